"""Runs vkserve's own benchmarks, and refuses a time that comes with a wrong answer or a fallback."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from timing import Case, Result

# The largest relative L2 error of a correct answer.
F32_TOLERANCE = 1e-4
F16_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Harness:
    fixtures: Path
    # The folder of the built benchmarks. Without one, cargo builds and runs them.
    built: Path | None
    compile_mode: str

    def case(self, model: str, name: str = "batch1") -> Case:
        return Case(self.fixtures / model, name)

    def run(self, bench: str, models: list[str], *flags: str, **environment: str) -> list[str]:
        """Runs a benchmark of benches/ on the models' fixtures, and returns the lines that it prints."""
        command = [str(self.built / bench)] if self.built else ["cargo", "bench", "--quiet", "--bench", bench, "--"]
        command += [str(self.fixtures / model) for model in models]
        command += flags
        finished = subprocess.run(
            command, check=True, cwd=Path(__file__).parent, env=os.environ | environment, stdout=subprocess.PIPE
        )
        return finished.stdout.decode().splitlines()

    def time_models(self, models: list[str], *flags: str, **environment: str) -> list[Result]:
        results: list[Result] = [json.loads(line) for line in self.run("latency", models, *flags, **environment)]
        tolerance = F32_TOLERANCE if "--f32" in flags else F16_TOLERANCE
        for result in results:
            if result["error"] is None or result["error"] > tolerance:
                raise RuntimeError(f"vkserve's answer is wrong: {result}")
            if result["fallbacks"]:
                raise RuntimeError(f"a model did not run wholly on its device: {result}")
        return results

    def time(self, case: Case, *flags: str, **environment: str) -> Result:
        [result] = self.time_models([case.folder.name], "--case", case.name, *flags, **environment)
        return result
