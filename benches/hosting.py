"""Runs the scenarios of benches/scenarios on a GPU, and prints each bar beside what was measured.

It first exports the models with seeded weights, for which it needs tests/requirements-full.txt and no network.
The exit status is 1 if a bar was missed or a scenario failed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ("resnet50-torchscript", "minilm-torchscript")
MIB = 1 << 20
COLD_DRIVER = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}

Report = dict[str, Any]


class Figure(NamedTuple):
    """A measurement, which is None if there was nothing to measure. Without a bound it is only reported."""

    what: str
    value: float | None
    least: float | None = None
    most: float | None = None

    def missed(self) -> bool:
        if self.value is None:
            return self.least is not None or self.most is not None
        too_low = self.least is not None and self.value < self.least
        return too_low or (self.most is not None and self.value > self.most)

    def cells(self) -> list[str]:
        bounds = [f"{word} {bound:g}" for word, bound in (("≥", self.least), ("≤", self.most)) if bound is not None]
        verdict = "missed" if self.missed() else "met" if bounds else ""
        value = "none" if self.value is None else f"{round(self.value, 3):g}"
        return [self.what, value, ", ".join(bounds), verdict]


def row(report: Report, phase_name: str, model: str) -> Report:
    found: Report = next(row for row in report["models"] if (row["phase"], row["name"]) == (phase_name, model))
    return found


def phase(report: Report, name: str) -> Report:
    found: Report = next(phase for phase in report["phases"] if phase["name"] == name)
    return found


def ratio(part: float | None, whole: float | None, scale: float = 1) -> float | None:
    return scale * part / whole if part is not None and whole else None


def added_latency(alone: Report, loaded: Report) -> Iterator[Figure]:
    """A p99 leaves out the requests that were lost, so those have a bar too."""
    before, after = alone["p99_ms"], loaded["p99_ms"]
    yield Figure("p99 over its p99 alone, ms", None if None in (before, after) else after - before, most=2)
    yield Figure("requests without an answer", loaded["sent"] - loaded["answered"], most=0)
    yield Figure("p50 alone, ms", alone["p50_ms"])
    yield Figure("p99 alone, ms", before)


def paging(report: Report) -> Iterator[Figure]:
    zipf, sweep = row(report, "zipf", "resnet50"), phase(report, "sweep")
    device = max(sweep["devices"], key=lambda device: device["peak_reserved_bytes"])
    yield Figure("answered rightly within 100 ms, %", ratio(zipf["on_time"], 1, 100), least=99.9)
    yield Figure(
        "peak memory, % of budget", ratio(device["peak_reserved_bytes"], device["budget_bytes"], 100), most=100
    )
    yield Figure("most models resident", max(usage["resident_models"] for usage in phase(report, "zipf")["memory"]))
    yield Figure("p99, ms", zipf["p99_ms"])
    yield Figure("page-ins", zipf["page_ins"])
    yield Figure("highest rate that holds, requests/s", sweep["sweep"]["highest_rate"])
    yield Figure("time to load all, s", report["load_seconds"])


def parked(report: Report) -> Iterator[Figure]:
    times = row(report, "parked", "resnet50")["parked"]
    yield Figure("first request, p99, ms", times["p99_ms"], most=20)
    yield Figure("first request, p50, ms", times["p50_ms"])
    yield Figure("such requests", times["count"])


def priority(report: Report) -> Iterator[Figure]:
    yield from added_latency(row(report, "alone", "minilm"), row(report, "together", "minilm"))
    alone, together = (row(report, name, "bulk")["throughput"] for name in ("bulk-alone", "together"))
    yield Figure("bulk throughput kept, %", ratio(together, alone, 100), least=70)
    yield Figure("bulk alone, batches of 32 per s", alone)


def churn(report: Report) -> Iterator[Figure]:
    yield from added_latency(row(report, "alone", "minilm"), row(report, "churn", "minilm"))
    yield Figure("loads meanwhile", phase(report, "churn")["loads"], least=1)
    yield Figure("pipelines compiled meanwhile", phase(report, "churn")["new_pipelines"], least=1)


def overload(report: Report) -> Iterator[Figure]:
    peak, over = row(report, "peak", "resnet50"), row(report, "overload", "resnet50")
    yield Figure("goodput, % of the peak", ratio(over["goodput"], peak["throughput"], 100), least=90)
    yield Figure("expired requests answered late by, max, ms", over["expiry"]["max_ms"], most=5)
    yield Figure("expired requests answered late by, p99, ms", over["expiry"]["p99_ms"])
    for side in ("host", "device"):
        sizes = [usage[f"{side}_bytes"] for usage in phase(report, "overload")["memory"]]
        yield Figure(f"growth of {side} memory, MiB", None if None in sizes else (max(sizes) - sizes[0]) / MIB, most=16)
    yield Figure("peak, requests/s", peak["throughput"])
    yield Figure("sent, requests/s", over["sent"] / phase(report, "overload")["seconds"])


def batching(report: Report) -> Iterator[Figure]:
    one, many = row(report, "one", "resnet50"), row(report, "many", "resnet50")
    yield Figure("throughput of 64 callers over that of one", ratio(many["throughput"], one["throughput"]), least=4)
    yield Figure("one caller, requests/s", one["throughput"])
    yield Figure("mean batch of 64 callers", many["mean_batch"])


# The longest comes last.
SCENARIOS: dict[str, Callable[[Report], Iterator[Figure]]] = {
    judge.__name__: judge for judge in (batching, priority, churn, overload, parked, paging)
}


def export(folder: Path) -> None:
    """Each model in a process of its own, as much of an export runs on one core."""
    make = [sys.executable, str(ROOT / "tests/fixtures/make.py"), "--seeded", str(folder)]
    exports = [subprocess.Popen([*make, f"--only={name}"]) for name in FIXTURES if not (folder / name).exists()]
    statuses = [export.wait() for export in exports]
    if any(statuses):
        sys.exit("the models could not be exported")


def run(name: str, arguments: argparse.Namespace) -> list[Figure]:
    data, page = (arguments.output / f"{name}.{extension}" for extension in ("json", "html"))
    data.unlink(missing_ok=True)
    command = [*shlex.split(arguments.vkserve), "bench", f"--scenario={ROOT / 'benches/scenarios' / name}.toml"]
    command += [f"--model-dir={arguments.fixtures}", f"--time-scale={arguments.time_scale}", f"--json={data}"]
    command += [f"--html={page}", f"--device={arguments.device}"]
    start = time.monotonic()
    status = subprocess.run(command, env={**os.environ, **(COLD_DRIVER if name == "churn" else {})}).returncode
    print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
    failure = [Figure("exit status of vkserve bench", status, least=0, most=0)] if status else []
    return [*failure, *SCENARIOS[name](json.loads(data.read_text()))] if data.exists() else failure


def main() -> None:
    cargo = f"cargo run --release --quiet --manifest-path {shlex.quote(str(ROOT / 'Cargo.toml'))} --"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"some of {', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--vkserve", default=cargo, help="how to run the command, such as the path of a built one")
    parser.add_argument("--device", default="gpu", help="as for vkserve")
    parser.add_argument("--time-scale", type=float, default=1, help="multiplies the measured time of each phase")
    parser.add_argument("--fixtures", type=Path, default=ROOT / "target/seeded", help="where the models are kept")
    parser.add_argument("--output", type=Path, default=ROOT / "target/hosting", help="where the reports go")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SCENARIOS):
        parser.error(f"there is no scenario {', '.join(sorted(unknown))}; choose from {', '.join(SCENARIOS)}")
    export(arguments.fixtures)
    arguments.output.mkdir(parents=True, exist_ok=True)

    figures = [(name, figure) for name in arguments.names or SCENARIOS for figure in run(name, arguments)]
    print("| Scenario | Figure | Measured | Bar | Result |\n|---|---|---|---|---|")
    for name, figure in figures:
        print(f"| {' | '.join([name, *figure.cells()])} |")
    sys.exit(any(figure.missed() for _, figure in figures))


if __name__ == "__main__":
    main()
