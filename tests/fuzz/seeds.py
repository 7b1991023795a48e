"""Usage: seeds.py TARGET CORPUS FOLDER...

Fills CORPUS with the small files of TARGET's format that lie in the folders, or in the archives there.
"""

import hashlib
import json
import sys
import tarfile
from collections.abc import Iterator
from itertools import chain, product
from pathlib import Path

# The suffixes of each target's files, and that of its weights if they lie apart.
SUFFIXES = {
    "onnx": (".onnx", None),
    "ncnn": (".param", ".bin"),
    "mnn": (".mnn", None),
    "picture": (".jpg .png .webp", None),
    "npy": (".npy", None),
    "paddle": (".pdmodel .json", ".pdiparams"),
}
DIVIDER = b"\n--weights--\n"
LARGEST = 32 << 10


def seeds(folder: Path, suffix: str, weights: str | None) -> Iterator[bytes]:
    for path in folder.rglob(f"*{suffix}"):
        files = [path, path.with_suffix(weights)] if weights else [path]
        if all(file.is_file() for file in files) and sum(file.stat().st_size for file in files) <= LARGEST:
            yield DIVIDER.join(file.read_bytes() for file in files)
    for path in folder.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name.endswith(suffix) and member.size <= LARGEST and (file := archive.extractfile(member)):
                    yield file.read()


def checkpoint_seeds(folder: Path) -> Iterator[bytes]:
    """The seeded checkpoints, with their tables of tokens cut to 16 rows."""
    for path in folder.glob("checkpoints/*/model.safetensors"):
        file = path.read_bytes()
        start = 8 + int.from_bytes(file[:8], "little")
        header = json.loads(file[8:start])
        data = b""
        for tensor in (tensor for tensor in header.values() if "shape" in tensor):
            begin, end = tensor["data_offsets"]
            if tensor["shape"][0] > 1000:
                end = begin + (end - begin) // tensor["shape"][0] * 16
                tensor["shape"][0] = 16
            tensor["data_offsets"] = [len(data), len(data) + end - begin]
            data += file[start + begin : start + end]
        text = json.dumps(header).encode()
        if len(data) <= 4 * LARGEST:
            yield path.with_name("config.json").read_bytes() + DIVIDER + len(text).to_bytes(8, "little") + text + data


def main() -> None:
    target, corpus, *folders = sys.argv[1:]
    if target == "checkpoint":
        found = [checkpoint_seeds(Path(folder)) for folder in folders]
    else:
        suffixes, weights = SUFFIXES[target]
        found = [seeds(Path(folder), suffix, weights) for folder, suffix in product(folders, suffixes.split())]
    for seed in chain(*found):
        Path(corpus, hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    main()
