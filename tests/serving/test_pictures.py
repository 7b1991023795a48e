"""Pictures' files as BYTES inputs, against Pillow. The models give back the pixels that they are given."""

import io
import json
import struct
import zlib

import numpy as np
import onnx
import pytest
from clients import PROTOCOLS, Client
from PIL import Image, ImageOps
from tritonclient.utils import InferenceServerException

SIDE = 32
MEAN = [0.485, 0.456, 0.406]
DEVIATION = [0.229, 0.224, 0.225]
PREPROCESSOR = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 40},
    "crop_size": {"height": SIDE, "width": SIDE},
    "resample": 3,
    "image_mean": MEAN,
    "image_std": DEVIATION,
}
OPTION = 'version = 1\npicture.x = { filter = "pillow_bilinear" }\n'


def write_model(folder, channels, files):
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", channels, SIDE, SIDE]) for name in "xy"
    )
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "pixels", [x], [y])
    folder.mkdir(parents=True)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), folder / "model.onnx")
    for name, text in files.items():
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def server(module_launcher):
    repository = module_launcher.folder / "models"
    write_model(repository / "configured", 3, {"preprocessor_config.json": json.dumps(PREPROCESSOR)})
    write_model(repository / "colour", 3, {"config.toml": OPTION})
    write_model(repository / "grey", 1, {"config.toml": OPTION})
    write_model(repository / "plain", 3, {})
    return module_launcher.serve(repository)


def saved(mode, kind, orientation=1, **options):
    """A smooth picture with no symmetry."""
    noise = np.random.default_rng(1).integers(0, 256, (3, 5, 4), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((90, 61), Image.Resampling.BICUBIC)
    picture = picture.convert(mode) if "A" in mode else picture.convert("RGB").convert(mode)
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = io.BytesIO()
    picture.save(file, kind, exif=exif, **options)
    return file.getvalue()


FILES = [
    *(saved("RGB", "JPEG", orientation) for orientation in range(1, 9)),
    saved("RGB", "JPEG", progressive=True),
    *(saved(mode, "JPEG") for mode in ("L", "CMYK")),
    *(saved(mode, "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    saved("RGB", "PNG", 6),
    saved("RGB", "WEBP", 8),
    saved("RGBA", "WEBP", lossless=True),
]


def pillow(file, model):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("L" if model == "grey" else "RGB")
    if model != "configured":
        return np.atleast_3d(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    width, height = (40 * side // min(picture.size) for side in picture.size)
    left = (width - SIDE) // 2
    top = (height - SIDE) // 2
    return np.asarray(
        picture.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("model", ["configured", "colour", "grey"])
def test_every_kind_of_file_gives_pillows_pixels(server, protocol, model):
    with Client(protocol, server) as client:
        pictures = client.infer(model, {"x": np.array(FILES, dtype=object)})["y"].transpose(0, 2, 3, 1)
    if model == "configured":
        pictures = (pictures * DEVIATION + MEAN) * 255
    errors = [np.abs(picture - pillow(file, model)).mean() for picture, file in zip(pictures, FILES, strict=True)]
    # Decoders of the lossy formats may differ by a level here and there.
    assert max(errors) < 1, errors


def test_a_preprocessor_leaves_the_input_of_floats_as_it_is(server):
    floats = np.random.default_rng(2).random((1, 3, SIDE, SIDE), dtype=np.float32)
    with Client("http", server) as client:
        np.testing.assert_array_equal(client.infer("configured", {"x": floats})["y"], floats)


def huge_png():
    """Its header says 20000x20000, and its pixels are missing."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 20000, 20000, 1, 0, 0, 0, 0)
    small = saved("1", "PNG")
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("model", "file", "cause"),
    [
        ("colour", b"GIF89a", "picture 1: it is no JPEG, PNG or WebP file"),
        ("colour", saved("RGB", "PNG")[:-400], "cannot be decoded"),
        ("colour", saved("RGB", "JPEG")[:-300], "cannot be decoded"),
        ("colour", huge_png(), "20000x20000 pixels; the limit is"),
        ("plain", FILES[0], "no `picture` option, and no preprocessor_config.json"),
    ],
    ids=["other format", "cut PNG", "cut JPEG", "huge", "no option"],
)
def test_a_bad_file_is_refused_with_its_cause(server, model, file, cause):
    with Client("http", server) as client, pytest.raises(InferenceServerException, match=cause):
        client.infer(model, {"x": np.array([FILES[0], file], dtype=object)})
