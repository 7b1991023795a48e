"""The models of the comparison, with seeded weights, as fixtures that hold the reference engines' answers."""

import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cases import Fixture, Request, images, tokens
from make import make

LENGTH = 128
# Each is longer than the one before, so it needs a plan and may need memory.
OTHER_LENGTHS = (160, 200, 256, 384)
# The width and depth of each text encoder.
ENCODERS = {"minilm": (384, 6), "minilm-l12": (384, 12), "distilbert": (768, 6), "bert": (768, 12)}
CLASSIFIERS = ("resnet50", "resnet18", "mobilenetv2_100", "vit")
# The fixture of each ncnn model, with its input's name, height and width.
NCNN = {
    "ncnn-resnet50": ("data", 224, 224),
    "ncnn-mobilenet-v2": ("data", 224, 224),
    "ncnn-nanodet": ("input.1", 320, 320),
    "ncnn-yolo11n": ("in0", 640, 640),
    "ncnn-cunet": ("Input1", 236, 236),
    "ncnn-upconv7": ("Input1", 100, 100),
    "ncnn-ultraface": ("input", 240, 320),
}
SQUARE = 4096


def build(name: str) -> Any:
    """The PyTorch module. Under one seed it has the same weights in any process."""
    import exported
    import timm

    if name in ENCODERS:
        return exported.encoder(*ENCODERS[name])
    if name == "vit":
        # In a CUDA graph, the same network from transformers takes two to three times as long as timm's.
        return exported.randomise_biases_and_norms(timm.create_model("vit_base_patch16_224"))
    return exported.convolutional(name)


def from_pytorch(name: str) -> Fixture:
    import exported

    def cases() -> dict[str, Request]:
        if name not in ENCODERS:
            return {f"batch{batch}": {"x": images(batch)} for batch in (1, 32)}
        longer = {f"length{length}": tokens(1, length) for length in OTHER_LENGTHS}
        return {f"batch{batch}": tokens(batch, LENGTH) for batch in (1, 32)} | longer

    example, axes = (tokens(2, 16), ["batch", "length"]) if name in ENCODERS else ({"x": images(2)}, ["batch"])
    return Fixture(name, partial(exported.export, partial(build, name), example, axes, "y", "torchscript"), cases)


def from_ncnn(name: str) -> Fixture:
    import ncnn_models

    blob, height, width = NCNN[name]
    [fixture] = (it for it in ncnn_models.fixtures() if it.name == name)
    image = images(1, height, width)
    pixels = (image / 4 + 0.5).clip(0, 1) if blob == "Input1" else image
    return replace(fixture, cases=lambda: {"batch1": {blob: pixels}})


def square_product(name: str) -> Fixture:
    from onnx import TensorProto, helper, numpy_helper

    x, weight = np.random.default_rng(0).standard_normal((2, SQUARE, SQUARE), dtype=np.float32)

    def write(path: Path) -> None:
        ports = [[helper.make_tensor_value_info(port, TensorProto.FLOAT, x.shape)] for port in "xy"]
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
        graph = helper.make_graph(nodes, name, ports[0], ports[1], [numpy_helper.from_array(weight, "w")])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        path.write_bytes(model.SerializeToString())

    return Fixture(name, write, lambda: {"batch1": {"x": x}})


def make_one(folder: Path, name: str) -> None:
    source: Callable[[str], Fixture] = from_ncnn if name in NCNN else from_pytorch
    make((square_product if name == "square" else source)(name), folder)


def make_all(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    missing = [name for name in dict.fromkeys(names) if not (folder / name).exists()]
    if missing:
        with multiprocessing.get_context("spawn").Pool(min(len(missing), multiprocessing.cpu_count())) as pool:
            pool.map(partial(make_one, folder), missing, chunksize=1)
