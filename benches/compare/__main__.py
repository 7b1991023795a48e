"""Times vkserve and other engines on the same machine, and writes the tables into docs/performance.md.

Needs tests/requirements-full.txt, benches/requirements.txt, and PyTorch with CUDA.
"""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "benches"), str(ROOT / "tests/fixtures")]

import performance_page  # noqa: E402
from models import export_all  # noqa: E402
from tables import TABLES  # noqa: E402
from vkserve_runs import Harness  # noqa: E402

# The names under which the page shows the peers' Python packages.
PEER_TITLES = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"some of {', '.join(TABLES)}; by default all")
    parser.add_argument("--fixtures", type=Path, default=ROOT / "target/compare", help="where the models are kept")
    parser.add_argument("--built", type=Path, help="a folder with the built latency and kernels benchmarks")
    parser.add_argument("--compile-mode", default="default", help="for torch.compile; others take many minutes")
    performance_page.add_arguments(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"there is no table {', '.join(sorted(unknown))}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    names = arguments.tables or list(TABLES)
    page = performance_page.Page(arguments.page, names)
    built = arguments.built.resolve() if arguments.built else None
    harness = Harness(arguments.fixtures.resolve(), built, arguments.compile_mode)
    export_all(harness.fixtures, [model for name in names for model in TABLES[name].models])
    for name in names:
        table = TABLES[name]
        machine = performance_page.describe_machine(arguments.vkserve, "cpu" if name == "cpu" else None)
        conditions = [f"{PEER_TITLES.get(package, package)} {version(package)}" for package in table.peer_packages]
        if name in ("architectures", "batches"):
            conditions.append(f"compile mode `{arguments.compile_mode}`")
        page.write_block(name, performance_page.format_block(table.measure(harness), machine, conditions))


if __name__ == "__main__":
    main()
