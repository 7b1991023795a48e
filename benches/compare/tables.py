"""The tables of the comparison. Each has a function that measures it, and yields its header and then its rows."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from models import ARCHITECTURE_TITLES, CLASSIFIERS, ENCODERS, NCNN_INPUTS, OTHER_LENGTHS, large_batch
from peers import ncnn_vulkan, onnx_runtime, pytorch
from performance_page import highlight_loss
from timing import Peer, Result, time_together, wait_until_ready
from vkserve_runs import Harness

Rows = Iterator[list[str]]

TITLES = {
    "resnet50": "ResNet-50",
    "bert": "BERT-base",
    "minilm": "MiniLM-L6",
    "vit": "ViT-B/16",
    "mobilenetv2_100": "MobileNetV2",
    "ncnn-resnet50": "ResNet-50",
    "ncnn-mobilenet-v2": "MobileNetV2",
    "ncnn-nanodet": "NanoDet-m 320",
    "ncnn-yolo11n": "YOLO11n 640",
    "ncnn-cunet": "waifu2x cunet 236",
}
ALL_ARCHITECTURES = ["resnet50", "bert", "minilm", "vit", *ARCHITECTURE_TITLES]
SINGLE_REQUESTS = dict.fromkeys(ALL_ARCHITECTURES, 1)
LARGE_BATCHES = {model: large_batch(model) for model in ALL_ARCHITECTURES}
# The threads on which PyTorch converts and copies, in the tables of architectures.
PEER_HOST_THREADS = 4
NCNN_MODELS = [name for name in TITLES if name in NCNN_INPUTS]
WEBGPU_MODELS = ["resnet50", "bert"]
CPU_MODELS = ["resnet50", "mobilenetv2_100", "minilm"]
# Two mixes of eight models each, which are hosted at once.
PYTORCH_MIX = [*CLASSIFIERS, *ENCODERS]
NCNN_MIX = [*NCNN_INPUTS, "ncnn-resnet50"]
MIB = 1 << 20
# A peer whose relative error is above this has not run the same model.
PEER_TOLERANCE = 0.1
# A virtual core's speed changes from second to second, so on the CPU the engines take turns for this many rounds.
CPU_ROUNDS = 5


def time_cell(result: Result) -> str:
    return f"{result['p50_ms']:.2f} / {result['p99_ms']:.2f}"


def speed_cell(speed: float) -> str:
    return highlight_loss(f"{speed:.2f}×", round(speed, 2) < 1)


def speed_over(ours: Result, theirs: Result) -> float:
    """Returns how many times as fast as a peer vkserve is."""
    if not theirs["error"] < PEER_TOLERANCE:
        raise RuntimeError(f"a peer's answer is wrong: {theirs}")
    return float(theirs["p50_ms"] / ours["p50_ms"])


def peer_cells(ours: Result, theirs: Result) -> list[str]:
    return [time_cell(theirs), speed_cell(speed_over(ours, theirs))]


def across_architectures(batch_sizes: dict[str, int], harness: Harness) -> Rows:
    """At batch 1, also times the matrix tier, whose plain shaders and barriers are what other cards get."""
    is_small = set(batch_sizes.values()) == {1}
    header = ["Model", "Batch", "vkserve", "Error", "Dispatches", "Compiled, CUDA graph", "Its device time", "Speed"]
    yield header + (["Matrix tier", "Speed"] if is_small else [])
    titles = TITLES | ARCHITECTURE_TITLES
    start_peer = partial(pytorch, harness.compile_mode, PEER_HOST_THREADS)
    cases = {model: harness.case(model, f"batch{batch}") for model, batch in batch_sizes.items()}
    peers = {model: Peer(start_peer, case, TORCHINDUCTOR_FREEZING="1") for model, case in cases.items()}
    wait_until_ready(peers.values())
    speeds = []
    matrix_speeds = []
    for model, case in cases.items():
        ours = harness.time(case)
        theirs = peers[model].time()
        speeds.append(speed_over(ours, theirs))
        row = [titles[model], str(batch_sizes[model]), time_cell(ours), f"{ours['error']:.0e}", str(ours["dispatches"])]
        row += [time_cell(theirs), f"{theirs['device_ms']:.2f}", speed_cell(speeds[-1])]
        if is_small:
            matrix_tier = harness.time(case, "--matrix")
            matrix_speeds.append(speed_over(matrix_tier, theirs))
            row += [time_cell(matrix_tier), speed_cell(matrix_speeds[-1])]
        yield row
    means = ["Geometric mean", "", "", "", "", "", "", speed_cell(statistics.geometric_mean(speeds))]
    yield means + (["", speed_cell(statistics.geometric_mean(matrix_speeds))] if is_small else [])


def against_ncnn(harness: Harness) -> Rows:
    yield ["Model", "Tensor cores", "vkserve", "Error", "ncnn", "Speed"]
    runs = [(model, True) for model in NCNN_MODELS] + [("ncnn-yolo11n", False), ("ncnn-cunet", False)]
    peers = [Peer(partial(ncnn_vulkan, tensor_cores), harness.case(model)) for model, tensor_cores in runs]
    wait_until_ready(peers)
    for (model, tensor_cores), peer in zip(runs, peers, strict=True):
        flags = [] if tensor_cores else ["--portable"]
        ours = harness.time(harness.case(model), *flags)
        our_cells = [TITLES[model], "on" if tensor_cores else "off", time_cell(ours), f"{ours['error']:.0e}"]
        yield our_cells + peer_cells(ours, peer.time())


def against_webgpu(harness: Harness) -> Rows:
    yield ["Model in f32", "vkserve, portable tier", "ONNX Runtime WebGPU", "Speed"]
    for model in WEBGPU_MODELS:
        case = harness.case(model)
        ours = harness.time(case, "--f32", "--portable")
        theirs = Peer(onnx_runtime, case).time()
        yield [TITLES[model], time_cell(ours), *peer_cells(ours, theirs)]


def median_round(rounds: list[Result]) -> Result:
    return sorted(rounds, key=itemgetter("p50_ms"))[len(rounds) // 2]


def on_the_cpu(harness: Harness) -> Rows:
    yield ["Model", "Threads", "vkserve", "ONNX Runtime", "Speed"]
    for threads in sorted({1, min(4, os.cpu_count() or 1)}):
        for model in CPU_MODELS:
            case = harness.case(model)
            our_rounds = []
            their_rounds = []
            for _ in range(CPU_ROUNDS):
                our_rounds.append(harness.time(case, "--f32", "--device", "cpu", "--threads", str(threads)))
                their_rounds.append(Peer(partial(onnx_runtime, threads), case).time())
            ours = median_round(our_rounds)
            yield [TITLES[model], str(threads), time_cell(ours), *peer_cells(ours, median_round(their_rounds))]


def many_models(harness: Harness) -> Rows:
    yield ["Mix", "vkserve, 64 callers", "Peer, a thread each", "Peer, a process each", "Speed"]
    mixes = [("PyTorch", PYTORCH_MIX, partial(pytorch)), ("ncnn", NCNN_MIX, partial(ncnn_vulkan))]
    for title, models, start_engine in mixes:
        cases = [harness.case(model) for model in models]
        one_process = Peer(start_engine, *cases)
        processes = [Peer(start_engine, case) for case in cases]
        wait_until_ready([one_process, *processes])
        [ours] = harness.time_models(models, "--case", "batch1", "--callers", "64")
        our_rate = ours["per_second"]
        their_rates = [one_process.time()["per_second"], time_together(processes)["per_second"]]
        rate_cells = [f"{rate:,.0f}/s" for rate in (our_rate, *their_rates)]
        yield [title, *rate_cells, speed_cell(our_rate / max(their_rates))]


def load_time(harness: Harness) -> Rows:
    yield ["ResNet-50 from ncnn's files", "vkserve", "ncnn", "Speed"]
    case = harness.case("ncnn-resnet50")
    with tempfile.TemporaryDirectory() as folder:
        # NVIDIA's driver has caches of its own, which start empty for both engines.
        environment = {"__GL_SHADER_DISK_CACHE_PATH": folder, "CUDA_CACHE_PATH": folder}
        for title in ("first load", "with warm caches"):
            our_ms = harness.time(case, "--cache", folder, **environment)["load_ms"]
            their_ms = Peer(ncnn_vulkan, case, **environment).time()["load_ms"]
            yield [title, f"{our_ms:,.0f} ms", f"{their_ms:,.0f} ms", speed_cell(their_ms / our_ms)]


def gemm_rate(harness: Harness) -> Rows:
    yield ["Matmul", "Kernel's rate"]
    header, *kernels = (line.split("\t") for line in harness.run("kernels", ["square"]))
    matmul = next(kernel for kernel in kernels if kernel[header.index("kernel")].startswith("matmul_"))
    rate = float(matmul[header.index("TFLOP/s")])
    yield ["M = N = K = 4096", f"{rate:.0f} TFLOP/s"]


def vkserve_alone(harness: Harness) -> Rows:
    yield ["Figure", "Measured"]
    for model in ("minilm", "bert"):
        new_lengths = [f"--case=length{length}" for length in OTHER_LENGTHS]
        _, *results = harness.time_models([model], "--case", "batch1", *new_lengths)
        extra_ms = max(result["first_ms"] - result["p50_ms"] for result in results)
        yield [f"{TITLES[model]}, first request at a new length, worst of {len(results)}", f"{extra_ms:.1f} ms extra"]

    case = harness.case("resnet50")
    busy_ms = harness.time(case)["p50_ms"]
    for suffix, flags in (("", []), (", with `keep_clocks_up`", ["--keep-clocks-up"])):
        rare_ms = harness.time(case, "--period", "100ms", *flags)["p50_ms"]
        measured = f"{rare_ms:.2f} ms, {rare_ms / busy_ms:.2f} times the latency of back-to-back requests"
        yield [f"ResNet-50, one request every 100 ms{suffix}", measured]

    used_bytes = harness.time(harness.case("resnet50", "batch32"))["device_bytes"]
    parameters = 25_530_472
    # Most activations are live in the first stage: a block's input, the input of its last layer, and its output.
    activations = 32 * 56 * 56 * (256 + 64 + 256)
    f16_bytes = 2 * (parameters + activations)
    measured = f"{used_bytes / MIB:.0f} MiB, {used_bytes / f16_bytes:.2f} times its weights and live activations"
    yield ["ResNet-50, device memory at batch 32", measured]


class Table(NamedTuple):
    measure: Callable[[Harness], Rows]
    # The fixtures that must be exported first.
    models: list[str]
    # The Python packages whose versions are written under the table.
    peer_packages: list[str]


# Each key is also the name of the table's block in docs/performance.md.
TABLES = {
    "architectures": Table(partial(across_architectures, SINGLE_REQUESTS), ALL_ARCHITECTURES, ["torch"]),
    "batches": Table(partial(across_architectures, LARGE_BATCHES), ALL_ARCHITECTURES, ["torch"]),
    "ncnn": Table(against_ncnn, NCNN_MODELS, ["ncnn"]),
    "webgpu": Table(against_webgpu, WEBGPU_MODELS, ["onnxruntime", "onnxruntime-ep-webgpu"]),
    "many": Table(many_models, PYTORCH_MIX + NCNN_MIX, ["torch", "ncnn"]),
    "loading": Table(load_time, ["ncnn-resnet50"], ["ncnn"]),
    "alone": Table(vkserve_alone, ["minilm", "bert", "resnet50"], []),
    "gemm": Table(gemm_rate, ["square"], []),
    "cpu": Table(on_the_cpu, CPU_MODELS, ["onnxruntime"]),
}
