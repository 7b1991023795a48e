"""Compiles every kernel to shaders/spirv, or with --check fails if what is there is stale.

Needs glslang and spirv-val on the PATH, in the versions that tests/run installs. Nothing runs spirv-opt: drivers
optimise after specialisation, when far more is known.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
COMPILED = SOURCES / "spirv"
TARGET = ["--target-env", "vulkan1.2"]
# A build for counters reads past the L1 cache. That makes the tiled kernels several times as slow, so they have none.
WITHOUT_COUNTERS = re.compile(r"(matmul|flash_attention)_(mma|coopmat|portable)|empty")


def compile_kernel(source: Path, *options: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernel.spv"
        subprocess.run(["glslang", "--quiet", "-g0", *options, *TARGET, "-o", output, source], check=True)
        subprocess.run(["spirv-val", *TARGET, output], check=True)
        return output.read_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if a file is stale")
    check: bool = parser.parse_args().check

    wanted = {}
    for source in SOURCES.glob("*.comp"):
        wanted[COMPILED / f"{source.stem}.spv"] = compile_kernel(source)
        if not WITHOUT_COUNTERS.fullmatch(source.stem):
            wanted[COMPILED / f"counters/{source.stem}.spv"] = compile_kernel(source, "-DCOUNTERS")
        if "include/tensor_cores_mma.glsl" in source.read_text():
            wanted[COMPILED / f"{source.stem}_emulated.spv"] = compile_kernel(source, "-DEMULATED")
        if "include/matmul_staging.glsl" in source.read_text():
            wanted[COMPILED / f"{source.stem}_integers.spv"] = compile_kernel(source, "-DINTEGERS")
    present = {path: path.read_bytes() for path in COMPILED.rglob("*.spv")}
    stale = sorted(path for path in wanted.keys() | present.keys() if wanted.get(path) != present.get(path))
    for path in stale:
        if check:
            print(f"{path.relative_to(COMPILED)} is stale: run python shaders/build.py", file=sys.stderr)
        elif path in wanted:
            path.write_bytes(wanted[path])
        else:
            path.unlink()
    return 1 if check and stale else 0


if __name__ == "__main__":
    sys.exit(main())
