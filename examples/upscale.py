"""Doubles an image's size with waifu2x, through the C API. Images are binary PPM files, so only numpy is needed.

    cargo rustc --release --lib --no-default-features --features capi --crate-type cdylib
    python3 examples/upscale.py target/release/libvkserve.so scale2.0x_model.param small.ppm large.ppm

Use an upconv7 model of https://github.com/nihui/waifu2x-ncnn-vulkan, with the .bin beside the .param.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from vkserve import Engine, Error, Library, Model

# The model does not pad: it uses up this many pixels on each side.
MARGIN = 7


def upscale(model: Model, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Both images have the shape [height, width, 3]."""
    padded = np.pad(image, ((MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)), mode="edge")
    batch = padded.transpose(2, 0, 1)[None].astype(np.float32) / 255
    [planes] = model.infer({model.inputs[0]: batch}).values()
    if planes.shape != (1, 3, 2 * image.shape[0], 2 * image.shape[1]):
        raise ValueError(f"the model turns {image.shape} into {planes.shape}, so it is not upconv7")
    return np.asarray((planes[0].transpose(1, 2, 0).clip(0, 1) * 255).round(), np.uint8)


def read_ppm(path: Path) -> NDArray[np.uint8]:
    data = path.read_bytes()
    gap = rb"(?:\s|#[^\n]*\n)+"
    header = re.match(rb"P6%b(\d+)%b(\d+)%b255\s" % (gap, gap, gap), data)
    if not header:
        raise ValueError(f"{path} is not a binary PPM with 8 bits to a channel")
    return np.frombuffer(data, np.uint8, offset=header.end()).reshape(int(header[2]), int(header[1]), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description="Doubles an image's size with waifu2x.")
    for name in ("library", "model", "image", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    try:
        engine = Engine(Library(arguments.library), device=arguments.device)
        model = engine.load("waifu2x", arguments.model)
        large = upscale(model, read_ppm(arguments.image))
        height, width, _ = large.shape
        arguments.output.write_bytes(b"P6 %d %d 255\n" % (width, height) + large.tobytes())
    except (Error, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"{width}x{height} on {model.handle.stats()['device_name']}")


if __name__ == "__main__":
    main()
