"""Times quantised models, and writes the results into docs/performance.md.

On the CPU each model is compared with ONNX Runtime, and on a GPU with its float twin in f16. The script first exports
and quantises the models with seeded weights, which needs tests/requirements-full.txt and no network.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import performance_page
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from performance_page import ROOT, highlight_loss

Request = dict[str, NDArray[Any]]
SECONDS = 1
TURNS = 5
LAYERS = 8
WIDTH = 2048
RANDOM = np.random.default_rng(0)
IMAGE: Request = {"x": RANDOM.uniform(-1, 1, (1, 3, 224, 224)).astype(np.float32)}
VECTOR: Request = {"x": RANDOM.uniform(-1, 1, (1, WIDTH)).astype(np.float32)}


def text(length: int) -> Request:
    ids = RANDOM.integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


class Calibration:
    """Gives ONNX Runtime's quantiser one image."""

    def __init__(self) -> None:
        self.requests = iter([IMAGE])

    def get_next(self) -> Request | None:
        return next(self.requests, None)


def qdq(source: Path, path: Path) -> None:
    quantize_static(source, path, Calibration(), per_channel=True, activation_type=QuantType.QUInt8)


def dynamic(source: Path, path: Path) -> None:
    quantize_dynamic(source, path, per_channel=True)


def write_products(path: Path, accuracy_level: int) -> None:
    """Writes a chain of products of a vector and 4-bit weights, with a scale for every 32."""
    nodes = []
    weights = []
    names = ["x", *(f"h{layer}" for layer in range(1, LAYERS)), "y"]
    for layer in range(LAYERS):
        codes = RANDOM.integers(0, 256, (WIDTH, WIDTH // 32, 16), dtype=np.uint8)
        scales = RANDOM.uniform(-1, 1, (WIDTH, WIDTH // 32)).astype(np.float32) / (3 * WIDTH**0.5)
        weights += [numpy_helper.from_array(codes, f"q{layer}"), numpy_helper.from_array(scales, f"s{layer}")]
        node = helper.make_node("MatMulNBits", [names[layer], f"q{layer}", f"s{layer}"], [names[layer + 1]])
        node.domain = "com.microsoft"
        attributes = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 32, "accuracy_level": accuracy_level}
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        nodes.append(node)
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, WIDTH])] for name in "xy"]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", ports[0], ports[1], weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


class Work(NamedTuple):
    title: str
    file: str
    # The fixture that is quantised, if there is one.
    twin: str | None
    write: Callable[[Path, Path], None]
    request: Request


WORKS = [
    Work("MiniLM-L6, dynamic int8, 16 tokens", "minilm", "minilm-torchscript", dynamic, text(16)),
    Work("MiniLM-L6, dynamic int8, 128 tokens", "minilm", "minilm-torchscript", dynamic, text(128)),
    Work("BERT-base, dynamic int8, 128 tokens", "bert", "bert-torchscript", dynamic, text(128)),
    Work("ViT-B/16, dynamic int8", "vit", "vit-torchscript", dynamic, IMAGE),
    Work("ResNet-50, QDQ", "resnet50", "resnet50-torchscript", qdq, IMAGE),
    Work(
        "8 products of a vector and 2048² 4-bit weights", "products", None, lambda _, it: write_products(it, 0), VECTOR
    ),
    Work("the same with `accuracy_level` 4", "products-level4", None, lambda _, it: write_products(it, 4), VECTOR),
]


def prepare(work: Work, fixtures: Path) -> Path:
    """Returns the path of the quantised model, after making it if it is missing."""
    path = fixtures / f"{work.file}-quantised.onnx"
    if not path.exists():
        make = [sys.executable, str(ROOT / "tests/fixtures/make.py"), "--seeded", str(fixtures)]
        if work.twin:
            subprocess.run([*make, f"--only={work.twin}"], check=True)
        fixtures.mkdir(parents=True, exist_ok=True)
        work.write(fixtures / f"{work.twin}/model.onnx", path)
    return path


def bench(vkserve: list[str], path: Path, request: Request, *flags: str) -> dict[str, Any]:
    """Returns the report's row for the model. A run in which a node falls back to the CPU is refused."""
    shapes = [f"--shape={name}={'x'.join(map(str, array.shape))}" for name, array in request.items()]
    with tempfile.TemporaryDirectory() as folder:
        report_path = Path(folder, "report.json")
        command = [*vkserve, "bench", str(path), f"--duration={SECONDS}s", f"--json={report_path}", *shapes, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        report = json.loads(report_path.read_text())
    if fallbacks := report["hosted"][0]["fallbacks"]:
        sys.exit(f"{path} does not run wholly on its device: {fallbacks}")
    row: dict[str, Any] = report["models"][0]
    return row


def session(path: Path, threads: int, is_optimised: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def onnx_runtime_ms(path: Path, request: Request, threads: int) -> float:
    model = session(path, threads)
    times = []
    end = time.perf_counter() + 1.5 * SECONDS
    while (start := time.perf_counter()) < end:
        model.run(None, request)
        times.append(time.perf_counter() - start)
    # The first third is the warm-up.
    return float(np.median(times[len(times) // 3 :])) * 1e3


def errors(vkserve: list[str], path: Path, request: Request) -> list[str]:
    """Returns how far vkserve, and ONNX Runtime with its optimiser, are from ONNX Runtime without."""
    [expected] = session(path, 1, is_optimised=False).run(None, request)
    [optimised] = session(path, 1).run(None, request)
    with tempfile.TemporaryDirectory() as folder:
        for name, array in request.items():
            np.save(Path(folder, name), array)
        inputs = [f"--input={name}={folder}/{name}.npy" for name in request]
        command = [*vkserve, "run", str(path), "--device=cpu", *inputs, f"--output={folder}/outputs.npz"]
        subprocess.run(command, check=True, capture_output=True)
        [own] = np.load(Path(folder, "outputs.npz")).values()
    return [f"{np.linalg.norm(it - expected) / np.linalg.norm(expected):.0e}" for it in (own, optimised)]


def memory_share(vkserve: list[str], path: Path, device: str) -> str:
    report = subprocess.run(
        [*vkserve, "inspect", str(path), f"--device={device}", "--json"], check=True, capture_output=True
    )
    share = json.loads(report.stdout)["weight_bytes"] / path.stat().st_size
    return highlight_loss(f"{share:.2f}", share > 1.3)


def speed_ratio(ratio: float) -> str:
    return highlight_loss(f"{ratio:.2f}", ratio < 1)


def cpu_row(work: Work, path: Path, arguments: argparse.Namespace) -> list[str]:
    cells = [work.title]
    for threads in (1, arguments.threads):
        flags = ("--device=cpu", f"--cpu-threads={threads}", "--concurrency=1", "--warm-up=0.5s")
        turns = [
            (
                bench(arguments.vkserve, path, work.request, *flags)["p50_ms"],
                onnx_runtime_ms(path, work.request, threads),
            )
            for _ in range(TURNS)
        ]
        own, peer = np.median(turns, axis=0)
        cells += [f"{own:.3g}", speed_ratio(peer / own)]
    return [*cells, memory_share(arguments.vkserve, path, "cpu"), *errors(arguments.vkserve, path, work.request)]


def gpu_rate(work: Work, path: Path, callers: int, arguments: argparse.Namespace, *flags: str) -> float:
    """Returns the answers a second. An image is sent as a picture of bytes."""
    request = work.request
    if request is IMAGE:
        request = {"x": np.zeros((1, 224, 224, 3), np.uint8)}
        flags += ("--picture=x={mean=[127.5],scale=[0.00784]}",)
    flags += (f"--device={arguments.device}", f"--concurrency={callers}", "--warm-up=0.7s")
    return float(bench(arguments.vkserve, path, request, *flags)["throughput"])


def gpu_row(work: Work, path: Path, arguments: argparse.Namespace) -> list[str]:
    cells = [work.title]
    target = 1.4 if work.write is qdq else 0.7
    for callers in (1, 64):
        twin = gpu_rate(work, arguments.fixtures / f"{work.twin}/model.onnx", callers, arguments, "--precision=f16")
        cells.append(f"{twin:,.0f}")
        for flags in (["--precision=f16"], []):
            ratio = gpu_rate(work, path, callers, arguments, *flags) / twin
            has_target = callers > 1 or work.write is not qdq
            cells.append(highlight_loss(f"{ratio:.2f}", has_target and ratio < target))
    return [*cells, memory_share(arguments.vkserve, path, arguments.device)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="as for vkserve")
    parser.add_argument("--threads", type=int, default=4, help="the CPU is timed with one thread, and with this many")
    parser.add_argument("--fixtures", type=Path, default=ROOT / "target/seeded", help="where the models are kept")
    performance_page.add_arguments(parser)
    arguments = parser.parse_args()
    is_cpu = arguments.device == "cpu"
    name = "quantised_cpu" if is_cpu else "quantised_gpu"
    page = performance_page.Page(arguments.page, [name])
    if is_cpu:
        header = ["1 thread, ms", "Speed-up", f"{arguments.threads} threads, ms", "Speed-up", "Memory ÷ file"]
        header += ["Error", "ONNX Runtime's own"]
        rows = [cpu_row(work, prepare(work, arguments.fixtures), arguments) for work in WORKS]
        machine, conditions = performance_page.describe_cpu(), [f"ONNX Runtime {onnxruntime.__version__}"]
    else:
        header = ["Twin, 1 caller", "With f16", "With f32", "Twin, 64 callers", "With f16", "With f32", "Memory ÷ file"]
        rows = [gpu_row(work, prepare(work, arguments.fixtures), arguments) for work in WORKS if work.twin]
        device_id = arguments.device if ":" in arguments.device else None
        machine, conditions = performance_page.describe_machine(arguments.vkserve, device_id), []
    page.write_block(name, performance_page.format_block([["Work", *header], *rows], machine, conditions))


if __name__ == "__main__":
    main()
