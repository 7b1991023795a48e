"""Measures what vkserve and Triton add to a request, with perf_analyzer and a model that adds one to 16 numbers.

The results go into docs/performance.md.
This Triton has only its Python back end. It runs with and without dynamic batching, and its better figure counts.
The exit status is 1 if vkserve's p50 is over half of Triton's, or its throughput under double. To install the peers:

    source tests/tools.sh && use_python tests/requirements.txt && use_peer perf_analyzer && use_peer triton
"""

import argparse
import csv
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from typing import NamedTuple

import onnx
import performance_page
from servers import PROTOCOLS, Ports, address_flags, free_ports, running_server

BLOCK_NAME = "serving"
ONNX_MODEL = """<ir_version: 8, opset_import: ["": 17]>
add (float[N, 16] x) => (float[N, 16] y) <float one = {1}> { y = Add(x, one) }"""
TRITON_CONFIG = """backend: "python"
max_batch_size: 32
input { name: "x" data_type: TYPE_FP32 dims: 16 }
output { name: "y" data_type: TYPE_FP32 dims: 16 }
instance_group { kind: KIND_CPU }
"""
TRITON_MODEL = """import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        inputs = (triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("y", x + 1)]) for x in inputs]
"""
TRITON_BATCHING = {"plain": "", "batched": "dynamic_batching {}\n"}


class Target(NamedTuple):
    """A column of perf_analyzer's report, and the ratio to Triton that it must reach."""

    title: str
    callers: int
    column: str
    ratio: float

    def is_latency(self) -> bool:
        return self.ratio < 1

    def best(self, values: list[float]) -> float:
        return min(values) if self.is_latency() else max(values)

    def is_met(self, ratio: float) -> bool:
        return ratio <= self.ratio if self.is_latency() else ratio >= self.ratio


TARGETS = (
    Target("p50 of 1 caller, µs", 1, "p50 latency", 0.5),
    Target("answers/s of 16 callers", 16, "Inferences/Second", 2),
)

# The median figure of each protocol, target and model.
Medians = dict[tuple[str, Target, str], float]


def find_program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"{name} is not installed; see --help")


def vkserve_command(vkserve: list[str], device: str, folder: Path, ports: Ports) -> list[str]:
    onnx.save(onnx.parser.parse_model(ONNX_MODEL), folder / "add.onnx")
    return [*vkserve, "serve", str(folder / "add.onnx"), f"--device={device}", *address_flags(ports)]


def triton_command(folder: Path, ports: Ports) -> list[str]:
    for name, batching in TRITON_BATCHING.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1" / "model.py").write_text(TRITON_MODEL)
        (folder / name / "config.pbtxt").write_text(TRITON_CONFIG + batching)
    server = Path(find_program("tritonserver"))
    command = [str(server), f"--model-repository={folder}", f"--backend-directory={server.parent / 'backends'}"]
    for protocol, port in ports.items():
        command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={port}"]
    return [*command, "--allow-metrics=false"]


def triton_version(port: int) -> str:
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/v2")
        return str(json.load(connection.getresponse())["version"])


def check_answer(port: int, model: str) -> None:
    """Checks one answer, because perf_analyzer checks none."""
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": list(range(16))}]}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", f"/v2/models/{model}/infer", json.dumps(request))
        answer = json.load(connection.getresponse())
    if [output["data"] for output in answer.get("outputs", [])] != [list(range(1, 17))]:
        sys.exit(f"the model {model} gave a wrong answer: {answer}")


def measure(target: Target, protocol: str, port: int, model: str, seconds: float) -> float:
    """perf_analyzer takes three windows. With so wide a margin it accepts the first three, however busy the machine."""
    with tempfile.NamedTemporaryFile("w+") as report:
        command = [
            find_program("perf_analyzer"),
            "-i",
            protocol,
            "-u",
            f"127.0.0.1:{port}",
            "-m",
            model,
            "-f",
            report.name,
        ]
        command += [f"--concurrency-range={target.callers}", f"--measurement-interval={round(seconds * 1000 / 3)}"]
        result = subprocess.run([*command, "--stability-percentage=999"], capture_output=True, text=True, timeout=600)
        rows = list(csv.DictReader(report))
    if result.returncode != 0 or not rows:
        sys.exit(f"perf_analyzer failed on {model} over {protocol}:\n{result.stdout}{result.stderr}")
    return float(rows[0][target.column])


def measure_rounds(arguments: argparse.Namespace, ports_of_model: dict[str, Ports]) -> Medians:
    """The servers take turns, so that a change in the machine's load falls on both."""
    rounds = defaultdict[tuple[str, Target, str], list[float]](list)
    for _, protocol, target, model in product(range(arguments.rounds), PROTOCOLS, TARGETS, ports_of_model):
        port = ports_of_model[model][protocol]
        rounds[protocol, target, model].append(measure(target, protocol, port, model, arguments.seconds))
    return {key: statistics.median(values) for key, values in rounds.items()}


def compare(medians: Medians) -> tuple[list[list[str]], bool]:
    """Returns the rows of the table, and whether every target was met."""
    rows = [["Protocol", "Figure", "vkserve", "Triton, Python back end", "Ratio", "Target", "Result"]]
    all_met = True
    for protocol, target in product(PROTOCOLS, TARGETS):
        ours = medians[protocol, target, "add"]
        theirs = target.best([medians[protocol, target, model] for model in TRITON_BATCHING])
        is_met = target.is_met(ours / theirs)
        all_met &= is_met
        figures = [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
        bound = f"{'≤' if target.is_latency() else '≥'} {target.ratio}"
        verdict = performance_page.highlight_loss("met" if is_met else "missed", not is_met)
        rows.append([PROTOCOLS[protocol], target.title, *figures, bound, verdict])
    return rows, all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="where vkserve runs the model (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="each figure is the median of these (default: 9)")
    parser.add_argument("--seconds", type=float, default=3, help="the length of one measurement (default: 3)")
    performance_page.add_arguments(parser)
    arguments = parser.parse_args()
    page = performance_page.Page(arguments.page, [BLOCK_NAME])
    # If cargo has to build vkserve, it does so here, and not while the server is awaited.
    machine = performance_page.describe_machine(arguments.vkserve, "cpu")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        our_ports = free_ports()
        command = vkserve_command(arguments.vkserve, arguments.device, folder, our_ports)
        stack.enter_context(running_server(command, our_ports))
        triton_ports = free_ports()
        stack.enter_context(running_server(triton_command(folder / "triton", triton_ports), triton_ports))
        ports_of_model = {"add": our_ports, **dict.fromkeys(TRITON_BATCHING, triton_ports)}
        for model, ports in ports_of_model.items():
            check_answer(ports["http"], model)
        conditions = [f"Triton {triton_version(triton_ports['http'])}", f"{arguments.rounds} rounds"]
        if arguments.device != "cpu":
            conditions.append(f"`--device {arguments.device}`")
        rows, all_met = compare(measure_rounds(arguments, ports_of_model))

    page.write_block(BLOCK_NAME, performance_page.format_block(rows, machine, conditions))
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
