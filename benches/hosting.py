"""Runs the scenarios of benches/scenarios, and writes the results and targets into docs/performance.md.

The script first exports the models with seeded weights, which needs tests/requirements-full.txt and no network.
Scenarios whose names begin with `cpu_` run on the CPU, and the others on a GPU.
The exit status is 1 if a target was missed or a scenario failed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import performance_page
from performance_page import ROOT, highlight_loss
from servers import PROTOCOLS, address_flags, free_ports, running_server

FIXTURES = ("resnet50-torchscript", "minilm-torchscript")
MIB = 1 << 20
NO_DRIVER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}

Report = dict[str, Any]


def format_value(value: float | None) -> str:
    """Gives three significant digits, and more for a percentage that is close to 100."""
    if value is None:
        return "none"
    if 99 <= value <= 101:
        return f"{value:.5g}"
    return f"{value:,.0f}" if abs(value) > 101 else f"{value:.3g}"


class Figure(NamedTuple):
    """A measurement, which is None if there was nothing to measure. A figure with no bound has no target."""

    title: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None

    def missed(self) -> bool:
        if self.value is None:
            return self.at_least is not None or self.at_most is not None
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)

    def cells(self) -> list[str]:
        bounds = [
            f"{word} {bound:g}" for word, bound in (("≥", self.at_least), ("≤", self.at_most)) if bound is not None
        ]
        verdict = "missed" if self.missed() else "met" if bounds else ""
        return [self.title, format_value(self.value), ", ".join(bounds), highlight_loss(verdict, self.missed())]


def row(report: Report, phase_name: str, model: str) -> Report:
    found: Report = next(row for row in report["models"] if (row["phase"], row["name"]) == (phase_name, model))
    return found


def phase(report: Report, name: str) -> Report:
    found: Report = next(phase for phase in report["phases"] if phase["name"] == name)
    return found


def ratio(part: float | None, whole: float | None, scale: float = 1) -> float | None:
    return scale * part / whole if part is not None and whole else None


def added_latency(alone: Report, loaded: Report, at_most: float) -> Iterator[Figure]:
    """A p99 leaves out the requests that were lost, so those have a target too."""
    before = alone["p99_ms"]
    after = loaded["p99_ms"]
    yield Figure("added to MiniLM's p99, ms", None if None in (before, after) else after - before, at_most=at_most)
    yield Figure("requests without an answer", loaded["sent"] - loaded["answered"], at_most=0)
    yield Figure("MiniLM's p50 alone, ms", alone["p50_ms"])
    yield Figure("MiniLM's p99 alone, ms", before)


def paging(report: Report) -> Iterator[Figure]:
    zipf = row(report, "zipf", "resnet50")
    sweep = phase(report, "sweep")
    device = max(sweep["devices"], key=lambda device: device["peak_reserved_bytes"])
    yield Figure("answered correctly within 100 ms, %", ratio(zipf["on_time"], 1, 100), at_least=99.9)
    yield Figure(
        "peak memory, % of budget", ratio(device["peak_reserved_bytes"], device["budget_bytes"], 100), at_most=100
    )
    yield Figure("most models resident", max(usage["resident_models"] for usage in phase(report, "zipf")["memory"]))
    yield Figure("p99.9, ms", zipf["p999_ms"], at_most=20)
    yield Figure("p99, ms", zipf["p99_ms"])
    yield Figure("page-ins", zipf["page_ins"])
    yield Figure("highest rate that holds, requests/s", sweep["sweep"]["highest_rate"])
    yield Figure("time to load all, s", report["load_seconds"])


def parked(report: Report) -> Iterator[Figure]:
    times = row(report, "parked", "resnet50")["parked"]
    yield Figure("first request, p99, ms", times["p99_ms"], at_most=4)
    yield Figure("first request, p50, ms", times["p50_ms"])
    yield Figure("such requests", times["count"])


def priority(report: Report) -> Iterator[Figure]:
    yield from added_latency(row(report, "alone", "minilm"), row(report, "together", "minilm"), at_most=2)
    alone = row(report, "bulk-alone", "bulk")["throughput"]
    together = row(report, "together", "bulk")["throughput"]
    yield Figure("ResNet-50's throughput kept, %", ratio(together, alone, 100), at_least=70)
    yield Figure("ResNet-50 alone, batches/s", alone)


def many_bulk(report: Report) -> Iterator[Figure]:
    urgent = row(report, "together", "minilm")
    yield Figure("MiniLM's p99, ms", urgent["p99_ms"], at_most=1.2)
    yield Figure("requests without an answer", urgent["sent"] - urgent["answered"], at_most=0)
    alone = row(report, "bulk-alone", "bulk")["throughput"]
    together = row(report, "together", "bulk")["throughput"]
    yield Figure("the bulk models' throughput kept, %", ratio(together, alone, 100), at_least=75)
    yield Figure("the bulk models alone, batches/s", alone)


def cpu_priority(report: Report) -> Iterator[Figure]:
    alone = row(report, "alone", "minilm")
    yield from added_latency(alone, row(report, "together", "minilm"), at_most=10)
    bulk = row(report, "bulk-alone", "bulk")
    together = row(report, "together", "bulk")["throughput"]
    yield Figure("ResNet-50's throughput kept, %", ratio(together, bulk["throughput"], 100))
    yield Figure("a batch of ResNet-50 alone, ms", bulk["p50_ms"])


def churn(report: Report) -> Iterator[Figure]:
    yield from added_latency(row(report, "alone", "minilm"), row(report, "churn", "minilm"), at_most=2)
    yield Figure("loads meanwhile", phase(report, "churn")["loads"], at_least=1)
    yield Figure("pipelines compiled meanwhile", phase(report, "churn")["new_pipelines"], at_least=1)


def goodput(report: Report, model: str) -> Iterator[Figure]:
    """The generator may fall behind the rate that was asked for, so the rate that it reached is shown too."""
    peak = row(report, "peak", model)["throughput"]
    for name in ("twice", "ten-times"):
        overloaded = row(report, name, model)
        load = f"{name.replace('-', ' ')} the peak"
        yield Figure(f"goodput at {load}, % of the peak", ratio(overloaded["goodput"], peak, 100), at_least=92)
        yield Figure(f"sent at {load}, requests/s", overloaded["sent"] / phase(report, name)["seconds"])
    yield Figure("peak, requests/s", peak)


def cpu_overload(report: Report) -> Iterator[Figure]:
    yield from goodput(report, "minilm")


def overload(report: Report) -> Iterator[Figure]:
    yield from goodput(report, "resnet50")
    overloaded = row(report, "twice", "resnet50")
    yield Figure("from a deadline to its error, max, ms", overloaded["expiry"]["max_ms"], at_most=5)
    yield Figure("from a deadline to its error, p99, ms", overloaded["expiry"]["p99_ms"])
    for side in ("host", "device"):
        sizes = [usage[f"{side}_bytes"] for usage in phase(report, "twice")["memory"]]
        growth = None if None in sizes else (max(sizes) - sizes[0]) / MIB
        yield Figure(f"growth of {side} memory, MiB", growth, at_most=16)


def batching(report: Report) -> Iterator[Figure]:
    one = row(report, "one", "resnet50")
    many = row(report, "many", "resnet50")
    yield Figure("throughput of 64 callers over that of one", ratio(many["throughput"], one["throughput"]), at_least=4)
    yield Figure("one caller, requests/s", one["throughput"])
    yield Figure("64 callers, requests/s", many["throughput"])
    yield Figure("mean batch of 64 callers", many["mean_batch"])


def served(report: Report) -> Iterator[Figure]:
    library = row(report, "main", "resnet50")["throughput"]
    for protocol, title in PROTOCOLS.items():
        remote = report["through_server"][protocol]
        rate = remote and row(remote, "main", "resnet50")["throughput"]
        yield Figure(f"{title}, % of the library's rate", ratio(rate, library, 100), at_least=50)
    yield Figure("the library, requests/s", library)


# Each function reads the report of the scenario file of its name, and fills the page's block of that name.
# The longest scenario comes last.
SCENARIOS: dict[str, Callable[[Report], Iterator[Figure]]] = {
    figures.__name__: figures
    for figures in (batching, priority, many_bulk, churn, overload, served, cpu_priority, cpu_overload, parked, paging)
}


def export(folder: Path) -> None:
    """Exports each model in a process of its own, since much of an export runs on one core."""
    make = [sys.executable, str(ROOT / "tests/fixtures/make.py"), "--seeded", str(folder)]
    exports = [subprocess.Popen([*make, f"--only={name}"]) for name in FIXTURES if not (folder / name).exists()]
    statuses = [export.wait() for export in exports]
    if any(statuses):
        sys.exit("the models could not be exported")


def bench(name: str, report_name: str, flags: list[str], arguments: argparse.Namespace) -> tuple[int, Report | None]:
    """Runs a scenario file, and returns the exit status and the report, if there is one."""
    json_path = arguments.output / f"{report_name}.json"
    json_path.unlink(missing_ok=True)
    command = [
        *arguments.vkserve,
        "bench",
        f"--scenario={ROOT / 'benches/scenarios' / name}.toml",
        f"--time-scale={arguments.time_scale}",
        f"--json={json_path}",
        f"--html={json_path.with_suffix('.html')}",
        *flags,
    ]
    environment = os.environ | (NO_DRIVER_CACHE if name == "churn" else {})
    start = time.monotonic()
    status = subprocess.run(command, env=environment).returncode
    print(f"{report_name} took {time.monotonic() - start:.0f} s", flush=True)
    return status, json.loads(json_path.read_text()) if json_path.exists() else None


def bench_through_server(name: str, arguments: argparse.Namespace) -> dict[str, Report | None]:
    """Serves ResNet-50, and sends it a scenario's traffic over each protocol. A run that fails has no report."""
    ports = free_ports()
    model = f"resnet50={arguments.fixtures / 'resnet50-torchscript/model.onnx'}"
    command = [*arguments.vkserve, "serve", model, "--precision=f16", f"--device={arguments.device}"]
    reports: dict[str, Report | None] = {}
    with running_server([*command, *address_flags(ports)], ports):
        for protocol, port in ports.items():
            status, report = bench(name, f"{name}-{protocol}", [f"--url={protocol}://127.0.0.1:{port}"], arguments)
            reports[protocol] = report if status == 0 else None
    return reports


def run_scenario(name: str, arguments: argparse.Namespace, page: performance_page.Page) -> bool:
    """Runs a scenario and writes its block. Returns True if every target was met."""
    device = "cpu" if name.startswith("cpu_") else arguments.device
    status, report = bench(name, name, [f"--device={device}", f"--model-dir={arguments.fixtures}"], arguments)
    if report is None:
        print(f"{name} failed without a report, so its block stays as it was", file=sys.stderr)
        return False
    if name == "served":
        report["through_server"] = bench_through_server(name, arguments)

    figures = list(SCENARIOS[name](report))
    if status != 0:
        figures.insert(0, Figure("exit status of vkserve bench", status, at_least=0, at_most=0))
    rows = [["Figure", "Measured", "Target", "Result"], *(figure.cells() for figure in figures)]
    machine = performance_page.describe_machine(arguments.vkserve, report["hosted"][0]["device"])
    conditions = [] if arguments.time_scale == 1 else [f"`--time-scale {arguments.time_scale:g}`"]
    page.write_block(name, performance_page.format_block(rows, machine, conditions))
    return not any(figure.missed() for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"some of {', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--device", default="gpu", help="as for vkserve")
    parser.add_argument("--time-scale", type=float, default=1, help="multiplies the measured time of each phase")
    parser.add_argument("--fixtures", type=Path, default=ROOT / "target/seeded", help="where the models are kept")
    parser.add_argument("--output", type=Path, default=ROOT / "target/hosting", help="where the reports go")
    performance_page.add_arguments(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SCENARIOS):
        parser.error(f"there is no scenario {', '.join(sorted(unknown))}; choose from {', '.join(SCENARIOS)}")
    names = arguments.names or list(SCENARIOS)
    page = performance_page.Page(arguments.page, names)
    export(arguments.fixtures)
    arguments.output.mkdir(parents=True, exist_ok=True)
    met = [run_scenario(name, arguments, page) for name in names]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
