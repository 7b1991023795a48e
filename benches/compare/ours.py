"""Runs vkserve's benchmarks, and refuses a time that comes with a wrong answer."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from timing import Case, Result


@dataclass(frozen=True)
class Bench:
    fixtures: Path
    built: Path | None
    compile_mode: str

    def case(self, model: str, name: str = "batch1") -> Case:
        return Case(self.fixtures / model, name)

    def run(self, bench: str, models: list[str], *flags: str, **environment: str) -> list[str]:
        command = [str(self.built / bench)] if self.built else ["cargo", "bench", "--quiet", "--bench", bench, "--"]
        command += [*(str(self.fixtures / model) for model in models), *flags]
        done = subprocess.run(
            command, check=True, cwd=Path(__file__).parent, env=os.environ | environment, stdout=subprocess.PIPE
        )
        return done.stdout.decode().splitlines()

    def all(self, models: list[str], *flags: str, **environment: str) -> list[Result]:
        results: list[Result] = [json.loads(line) for line in self.run("latency", models, *flags, **environment)]
        for result in results:
            if result["error"] is None or result["error"] > (1e-4 if "--f32" in flags else 1e-2):
                raise RuntimeError(f"vkserve's answer is off: {result}")
            if result["fallbacks"]:
                raise RuntimeError(f"a model did not run wholly on its device: {result}")
        return results

    def time(self, case: Case, *flags: str, **environment: str) -> Result:
        [result] = self.all([case.folder.name], "--case", case.name, *flags, **environment)
        return result
