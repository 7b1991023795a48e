"""Each table is the fixtures that it needs, and a function that measures its rows."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter

from models import CLASSIFIERS, ENCODERS, NCNN, OTHER_LENGTHS
from ours import Bench
from peers import ncnn_vulkan, onnx_runtime, pytorch
from timing import Case, Peer, Result, time_together, wait_for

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
FOUR = ["resnet50", "bert", "minilm", "vit"]
NCNN_FIVE = [name for name in TITLES if name in NCNN]
ON_CPU = ["resnet50", "mobilenetv2_100", "minilm"]
PYTORCH_EIGHT = [*CLASSIFIERS, *ENCODERS]
NCNN_EIGHT = [*NCNN, "ncnn-resnet50"]
MIB = 1 << 20
# A virtual core's speed changes from second to second, so there the engines take turns.
CPU_ROUNDS = 5


def times(result: Result) -> str:
    return f"{result['p50_ms']:.2f} / {result['p99_ms']:.2f}"


def beside(ours: Result, theirs: Result) -> list[str]:
    """A peer's times, and how many times as fast vkserve is. A peer that is far off has run something else."""
    if not theirs["error"] < 0.1:
        raise RuntimeError(f"a peer's answer is off: {theirs}")
    return [times(theirs), f"{theirs['p50_ms'] / ours['p50_ms']:.2f}×"]


def against_pytorch(bench: Bench) -> Rows:
    yield ["Model", "Batch", "vkserve", "Error", "CUDA graph", "Speed", "Compiled too", "Speed"]
    cases = [bench.case(model, batch) for batch in ("batch1", "batch32") for model in FOUR]

    def start(case: Case, mode: str | None) -> Peer:
        threads = 1 if case.name == "batch1" else min(8, os.cpu_count() or 1)
        return Peer(partial(pytorch, mode, threads), case, TORCHINDUCTOR_FREEZING="1")

    peers = {case: [start(case, mode) for mode in (None, bench.compile_mode)] for case in cases}
    wait_for(peer for pair in peers.values() for peer in pair)
    speeds = []
    for case in cases:
        ours, (plain, compiled) = bench.time(case), (peer.time() for peer in peers[case])
        speeds.append(compiled["p50_ms"] / ours["p50_ms"])
        own = [TITLES[case.folder.name], case.name.removeprefix("batch"), times(ours), f"{ours['error']:.0e}"]
        yield own + beside(ours, plain) + beside(ours, compiled)
    yield ["Geometric mean", "1", "", "", "", "", "", f"{statistics.geometric_mean(speeds[: len(FOUR)]):.2f}×"]


def against_ncnn(bench: Bench) -> Rows:
    yield ["Model", "Matrix units", "vkserve", "Error", "ncnn", "Speed"]
    runs = [(model, True) for model in NCNN_FIVE] + [("ncnn-yolo11n", False), ("ncnn-cunet", False)]
    peers = [Peer(partial(ncnn_vulkan, matrix=matrix), bench.case(model)) for model, matrix in runs]
    wait_for(peers)
    for (model, matrix), peer in zip(runs, peers, strict=True):
        ours = bench.time(bench.case(model), *([] if matrix else ["--portable"]))
        yield [
            TITLES[model],
            "on" if matrix else "off",
            times(ours),
            f"{ours['error']:.0e}",
            *beside(ours, peer.time()),
        ]


def against_webgpu(bench: Bench) -> Rows:
    yield ["Model in f32", "vkserve, portable tier", "ONNX Runtime WebGPU", "Speed"]
    for model in ("resnet50", "bert"):
        ours = bench.time(bench.case(model), "--f32", "--portable")
        yield [TITLES[model], times(ours), *beside(ours, Peer(onnx_runtime, bench.case(model)).time())]


def on_the_cpu(bench: Bench) -> Rows:
    yield ["Model", "Threads", "vkserve", "ONNX Runtime", "Speed"]
    for threads in sorted({1, min(4, os.cpu_count() or 1)}):
        for model in ON_CPU:
            case, flags = bench.case(model), ["--f32", "--device", "cpu", "--threads", str(threads)]
            peer = partial(onnx_runtime, threads=threads)
            rounds = [(bench.time(case, *flags), Peer(peer, case).time()) for _ in range(CPU_ROUNDS)]
            ours, theirs = (sorted(it, key=itemgetter("p50_ms"))[CPU_ROUNDS // 2] for it in zip(*rounds, strict=True))
            yield [TITLES[model], str(threads), times(ours), *beside(ours, theirs)]


def many_models(bench: Bench) -> Rows:
    yield ["Eight models", "vkserve, 64 callers", "Peer, a thread each", "Peer, a process each", "Speed"]
    mixes = [("PyTorch's", PYTORCH_EIGHT, partial(pytorch)), ("ncnn's", NCNN_EIGHT, partial(ncnn_vulkan))]
    for title, models, load in mixes:
        cases = [bench.case(model) for model in models]
        threaded, apart = Peer(load, *cases), [Peer(load, case) for case in cases]
        wait_for([threaded, *apart])
        [ours] = bench.all(models, "--case", "batch1", "--callers", "64")
        rates = [result["per_second"] for result in (ours, threaded.time(), time_together(apart))]
        yield [title, *(f"{rate:,.0f}/s" for rate in rates), f"{rates[0] / max(rates[1:]):.2f}×"]


def loading(bench: Bench) -> Rows:
    yield ["ResNet-50 from ncnn's files", "vkserve", "ncnn", "Speed"]
    case = bench.case("ncnn-resnet50")
    with tempfile.TemporaryDirectory() as folder:
        # NVIDIA's driver has a cache of its own, which starts empty for both.
        caches = {"__GL_SHADER_DISK_CACHE_PATH": folder}
        for title in ("first load", "with warm caches"):
            ours, peer = bench.time(case, "--cache", folder, **caches), Peer(ncnn_vulkan, case, **caches)
            own, theirs = ours["load_ms"], peer.ready()["load_ms"]
            peer.time()
            yield [title, f"{own:,.0f} ms", f"{theirs:,.0f} ms", f"{theirs / own:.1f}×"]


def by_itself(bench: Bench) -> Rows:
    yield ["What", "Measured"]
    rates = [line.split("\t")[4] for line in bench.run("kernels", ["square"]) if "\tmatmul_" in line]
    yield ["4096³ product", f"{float(rates[0]):.0f} TFLOP/s"]

    for model in ("minilm", "bert"):
        new = bench.all([model], "--case", "batch1", *(f"--case=length{length}" for length in OTHER_LENGTHS))[1:]
        extra = max(result["first_ms"] - result["p50_ms"] for result in new)
        yield [f"{TITLES[model]} at a new length, the worst of {len(new)}", f"{extra:.1f} ms more"]

    case = bench.case("resnet50")
    busy = bench.time(case)["p50_ms"]
    for title, flags in (("", []), (", clocks kept up", ["--keep-clocks-up"])):
        rare = bench.time(case, "--period", "100ms", *flags)["p50_ms"]
        yield [f"ResNet-50 every 100 ms{title}", f"{rare:.2f} ms, {rare / busy:.2f} times back to back"]

    batched = bench.time(bench.case("resnet50", "batch32"))
    # In halves: its parameters, and in the first stage a block's input, its last layer's input and its output.
    needed = 2 * (25_530_472 + 32 * 56 * 56 * (256 + 64 + 256))
    used = batched["device_bytes"]
    yield ["ResNet-50 at batch 32", f"{used / MIB:.0f} MiB, {used / needed:.2f} times its weights and live activations"]


TABLES: dict[str, tuple[list[str], Callable[[Bench], Rows]]] = {
    "pytorch": (FOUR, against_pytorch),
    "ncnn": (NCNN_FIVE, against_ncnn),
    "webgpu": (["resnet50", "bert"], against_webgpu),
    "many": (PYTORCH_EIGHT + NCNN_EIGHT, many_models),
    "loading": (["ncnn-resnet50"], loading),
    "alone": (["square", "minilm", "bert", "resnet50"], by_itself),
    "cpu": (ON_CPU, on_the_cpu),
}
