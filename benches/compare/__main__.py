"""Times vkserve and its peers on the same machine, and prints the tables of docs/performance.md.

Needs tests/requirements-full.txt, benches/requirements.txt, and PyTorch with CUDA.
"""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests/fixtures"))

from models import make_all  # noqa: E402
from ours import Bench  # noqa: E402
from tables import TABLES  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"some of {', '.join(TABLES)}; by default all")
    parser.add_argument("--fixtures", type=Path, default=ROOT / "target/compare", help="where the models are kept")
    parser.add_argument("--built", type=Path, help="a folder with the built latency and kernels benchmarks")
    parser.add_argument("--compile-mode", default="default", help="for torch.compile; others take many minutes")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"there is no table {', '.join(sorted(unknown))}")
    tables = [TABLES[name] for name in arguments.tables or TABLES]
    bench = Bench(arguments.fixtures.resolve(), arguments.built and arguments.built.resolve(), arguments.compile_mode)
    make_all(bench.fixtures, [name for names, _ in tables for name in names])
    for _, table in tables:
        print()
        for index, row in enumerate(table(bench)):
            print(f"| {' | '.join(row)} |" + (f"\n{'|---' * len(row)}|" if index == 0 else ""), flush=True)


if __name__ == "__main__":
    main()
