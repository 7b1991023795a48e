"""Exports the models of the comparison with seeded weights, as fixtures that hold the reference engines' outputs."""

import multiprocessing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cases import Fixture, Request, images, tokens
from make import make

SEQUENCE_LENGTH = 128
# Each length exceeds the one before, so it needs a new plan and may need more memory.
OTHER_LENGTHS = (160, 200, 256, 384)
# The width and depth of each text encoder.
ENCODERS = {"minilm": (384, 6), "minilm-l12": (384, 12), "distilbert": (768, 6), "bert": (768, 12)}
CLASSIFIERS = ("resnet50", "resnet18", "mobilenetv2_100", "vit")
# The fixture of each ncnn model, with its input's name, height and width.
NCNN_INPUTS = {
    "ncnn-resnet50": ("data", 224, 224),
    "ncnn-mobilenet-v2": ("data", 224, 224),
    "ncnn-nanodet": ("input.1", 320, 320),
    "ncnn-yolo11n": ("in0", 640, 640),
    "ncnn-cunet": ("Input1", 236, 236),
    "ncnn-upconv7": ("Input1", 100, 100),
    "ncnn-ultraface": ("input", 240, 320),
}
GEMM_SIZE = 4096
# The title of each network in architectures.py. That module imports PyTorch, which most tables do not need.
ARCHITECTURE_TITLES = {
    "mpnet": "MPNet-base",
    "llama": "Llama 135M, a whole prompt",
    "swin": "Swin-T",
    "convnext": "ConvNeXt-T",
    "efficientnet": "EfficientNet-B0",
    "whisper": "Whisper-base's encoder",
    "wav2vec2": "wav2vec 2.0 base, 5 s",
    "segformer": "SegFormer-B0 512",
    "detector": "ResNet-18 FPN detector 640",
    "unet": "U-Net 256",
}


def large_batch(name: str) -> int:
    """Networks with large inputs get a smaller batch."""
    return 8 if name in ("whisper", "wav2vec2", "segformer", "detector", "unet") else 32


def build_module(name: str) -> Any:
    """Builds a PyTorch module. Given the same seed, it has the same weights in any process."""
    import exported
    import timm
    from architectures import ARCHITECTURES

    if name in ARCHITECTURES:
        return ARCHITECTURES[name].build()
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
        return {f"batch{batch}": tokens(batch, SEQUENCE_LENGTH) for batch in (1, 32)} | longer

    example: Request = tokens(2, 16) if name in ENCODERS else {"x": images(2)}
    dynamic_axes = ["batch", "length"] if name in ENCODERS else ["batch"]
    write = partial(exported.export, partial(build_module, name), example, dynamic_axes, "y", "torchscript")
    return Fixture(name, write, cases)


def from_architecture(name: str) -> Fixture:
    import exported
    from architectures import ARCHITECTURES

    build, inputs, exporter = ARCHITECTURES[name]
    write = partial(exported.export, build, inputs(2), ["batch"], "y", exporter)
    return Fixture(name, write, lambda: {f"batch{batch}": inputs(batch) for batch in (1, large_batch(name))})


def from_ncnn(name: str) -> Fixture:
    import ncnn_models

    blob, height, width = NCNN_INPUTS[name]
    [fixture] = (it for it in ncnn_models.fixtures() if it.name == name)
    image = images(1, height, width)
    if blob == "Input1":
        # The waifu2x models take pixels in [0, 1], and the others take normalised images.
        image = (image / 4 + 0.5).clip(0, 1)
    return replace(fixture, cases=lambda: {"batch1": {blob: image}})


def square_matmul(name: str) -> Fixture:
    from onnx import TensorProto, helper, numpy_helper

    x, weight = np.random.default_rng(0).standard_normal((2, GEMM_SIZE, GEMM_SIZE), dtype=np.float32)

    def write(path: Path) -> None:
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)]
        outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, x.shape)]
        nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
        graph = helper.make_graph(nodes, name, inputs, outputs, [numpy_helper.from_array(weight, "w")])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        path.write_bytes(model.SerializeToString())

    return Fixture(name, write, lambda: {"batch1": {"x": x}})


def export_one(folder: Path, name: str) -> None:
    if name == "square":
        make(square_matmul(name), folder)
    elif name in ARCHITECTURE_TITLES:
        make(from_architecture(name), folder)
    elif name in NCNN_INPUTS:
        make(from_ncnn(name), folder)
    else:
        make(from_pytorch(name), folder)


def export_all(folder: Path, names: list[str]) -> None:
    """Exports the models that `folder` lacks, each in a process of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [name for name in dict.fromkeys(names) if not (folder / name).exists()]
    if missing:
        with multiprocessing.get_context("spawn").Pool(min(len(missing), multiprocessing.cpu_count())) as pool:
            pool.map(partial(export_one, folder), missing, chunksize=1)
