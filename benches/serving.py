"""Measures what vkserve and Triton 2.51 add to a request, with perf_analyzer and a model that adds one to 16 numbers.

That Triton has only its Python back end. It runs with and without dynamic batching, and its better figure counts.
The exit status is 1 if vkserve's p50 is over half of Triton's, or its throughput under double. To install the peers:

    source tests/tools.sh && use_python tests/requirements.txt && use_peer perf_analyzer && use_peer triton
"""

import argparse
import csv
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import onnx

PROTOCOLS = ("http", "grpc")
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

Ports = dict[str, int]


class Bar(NamedTuple):
    """A column of perf_analyzer's report, and the ratio to Triton that it must reach."""

    title: str
    callers: int
    column: str
    ratio: float

    def best(self, values: list[float]) -> float:
        return min(values) if self.ratio < 1 else max(values)


BARS = (Bar("p50 of 1 caller, µs", 1, "p50 latency", 0.5), Bar("answers/s of 16 callers", 16, "Inferences/Second", 2))


def program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"{name} is not installed; see --help")


def free_ports() -> Ports:
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as grpc:
        return {"http": http.getsockname()[1], "grpc": grpc.getsockname()[1]}


def ready(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/v2/health/ready", headers={"Connection": "close"})
        return connection.getresponse().status == 200
    return False


@contextmanager
def serving(command: list[str], ports: Ports) -> Iterator[None]:
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 120
            while not ready(ports["http"]):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not get ready:\n{log.read()}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


def vkserve_command(binary: str, device: str, folder: Path, ports: Ports) -> list[str]:
    onnx.save(onnx.parser.parse_model(ONNX_MODEL), folder / "add.onnx")
    addresses = [f"--{protocol}=127.0.0.1:{port}" for protocol, port in ports.items()]
    return [binary, "serve", str(folder / "add.onnx"), f"--device={device}", *addresses]


def triton_command(folder: Path, ports: Ports) -> list[str]:
    for name, batching in TRITON_BATCHING.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1" / "model.py").write_text(TRITON_MODEL)
        (folder / name / "config.pbtxt").write_text(TRITON_CONFIG + batching)
    server = Path(program("tritonserver"))
    command = [str(server), f"--model-repository={folder}", f"--backend-directory={server.parent / 'backends'}"]
    for protocol, port in ports.items():
        command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={port}"]
    return [*command, "--allow-metrics=false"]


def check(port: int, model: str) -> None:
    """perf_analyzer does not look at the answers."""
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 16], "data": list(range(16))}]}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", f"/v2/models/{model}/infer", json.dumps(request))
        answer = json.load(connection.getresponse())
    if [output["data"] for output in answer.get("outputs", [])] != [list(range(1, 17))]:
        sys.exit(f"the model {model} gave a wrong answer: {answer}")


def measure(bar: Bar, protocol: str, port: int, model: str, seconds: float) -> float:
    """perf_analyzer takes three windows. With so wide a margin it accepts the first three, however busy the machine."""
    with tempfile.NamedTemporaryFile("w+") as report:
        command = [program("perf_analyzer"), "-i", protocol, "-u", f"127.0.0.1:{port}", "-m", model, "-f", report.name]
        command += [f"--concurrency-range={bar.callers}", f"--measurement-interval={round(seconds * 1000 / 3)}"]
        result = subprocess.run([*command, "--stability-percentage=999"], capture_output=True, text=True, timeout=600)
        rows = list(csv.DictReader(report))
    if result.returncode != 0 or not rows:
        sys.exit(f"perf_analyzer failed on {model} over {protocol}:\n{result.stdout}{result.stderr}")
    return float(rows[0][bar.column])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vkserve", default="target/release/vkserve", help="the binary (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="where vkserve runs the model (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="each figure is the median of these (default: 9)")
    parser.add_argument("--seconds", type=float, default=3, help="the length of one measurement (default: 3)")
    arguments = parser.parse_args()

    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} at the start\n", flush=True)
    figures = defaultdict[tuple[str, Bar], defaultdict[str, list[float]]](lambda: defaultdict(list))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = free_ports()
        stack.enter_context(serving(vkserve_command(program(arguments.vkserve), arguments.device, folder, ours), ours))
        theirs = free_ports()
        stack.enter_context(serving(triton_command(folder / "triton", theirs), theirs))
        models = {"add": ours, **dict.fromkeys(TRITON_BATCHING, theirs)}
        for model, ports in models.items():
            check(ports["http"], model)
        # The servers take turns, so that a change in the machine's load falls on both.
        for protocol, bar in [(protocol, bar) for protocol in PROTOCOLS for bar in BARS] * arguments.rounds:
            for model, ports in models.items():
                figures[protocol, bar][model].append(measure(bar, protocol, ports[protocol], model, arguments.seconds))

    print("| Protocol | Figure | vkserve | Triton 2.51, Python back end | Ratio | Bar |\n|---|---|---|---|---|---|")
    missed = False
    for (protocol, bar), rounds in figures.items():
        vkserve = statistics.median(rounds["add"])
        triton = bar.best([statistics.median(rounds[model]) for model in TRITON_BATCHING])
        ratio = vkserve / triton
        met = bar.best([ratio, bar.ratio]) == ratio
        missed |= not met
        verdict = f"{'≤' if bar.ratio < 1 else '≥'} {bar.ratio}, {'met' if met else 'missed'}"
        print(f"| {protocol} | {bar.title} | {vkserve:,.0f} | {triton:,.0f} | {ratio:.2f} | {verdict} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
