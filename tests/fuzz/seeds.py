"""Usage: seeds.py TARGET CORPUS FOLDER...

Fills CORPUS with the small files of TARGET's format that lie in the folders, or in the archives there.
"""

import hashlib
import sys
import tarfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

# The suffixes of each target's files, and that of its weights if they lie apart.
SUFFIXES = {
    "onnx": (".onnx", None),
    "ncnn": (".param", ".bin"),
    "mnn": (".mnn", None),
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


def main() -> None:
    target, corpus, *folders = sys.argv[1:]
    suffixes, weights = SUFFIXES[target]
    for folder, suffix in product(folders, suffixes.split()):
        for seed in seeds(Path(folder), suffix, weights):
            Path(corpus, hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    main()
