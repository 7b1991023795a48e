"""Writes benchmark results into docs/performance.md, each with the machine and the peers that it was measured with.

A benchmark owns the text between `<!-- begin NAME -->` and `<!-- end NAME -->`, and leaves the rest of the page alone.
"""

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LINE_WIDTH = 120

Row = Sequence[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--page` and `--vkserve`. The latter is parsed into a list of words."""
    cargo = f"cargo run --release --quiet --manifest-path {shlex.quote(str(ROOT / 'Cargo.toml'))} --"
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md", help="the page to write into")
    parser.add_argument(
        "--vkserve", type=shlex.split, default=cargo, help="how to run the command, such as the path of a built one"
    )


def describe_cpu() -> str:
    """Returns, for example, `16 logical cores of AMD EPYC 9654`."""
    name = platform.processor() or platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            name = " ".join(value.split())
    return f"{os.cpu_count()} logical cores of {name}"


def describe_machine(vkserve: Sequence[str], device_id: str | None = None) -> str:
    """Describes the CPU and a device such as `vulkan:0`, which by default is the first that vkserve would choose."""
    listing = subprocess.run([*vkserve, "devices", "--json"], check=True, stdout=subprocess.PIPE).stdout
    devices = json.loads(listing)["devices"]
    device = next(it for it in devices if (it["id"] == device_id if device_id else it["default"]))
    if device["kind"] == "cpu":
        return describe_cpu()
    return f"{device['name']} (driver {device['driver']}) and {describe_cpu()}"


def highlight_loss(cell: str, is_loss: bool) -> str:
    """Losses and misses are bold, so that a reader finds them as easily as the wins."""
    return f"**{cell}**" if is_loss else cell


def format_row(row: Row) -> str:
    return f"| {' | '.join(row)} |"


def format_block(rows: Iterable[Row], machine: str, conditions: Sequence[str] = ()) -> str:
    """Formats a table, whose first row is the header. `conditions` are peers' versions and unusual settings."""
    header, *body = rows
    table = [format_row(header), "|---" * len(header) + "|", *map(format_row, body)]
    caption = f"Measured on {machine}"
    if conditions:
        caption += f", with {', '.join(conditions)}"
    return "\n".join([*table, "", *textwrap.wrap(f"{caption}.", LINE_WIDTH, break_on_hyphens=False)])


class Page:
    """The Markdown page that holds the results."""

    def __init__(self, path: Path, block_names: Iterable[str]) -> None:
        """Checks that the page has each block, so that no long measurement is made in vain."""
        self.path = path
        for name in block_names:
            self.split_around(name)

    def split_around(self, name: str) -> tuple[str, str]:
        """Returns the text before and after a block's content. The markers are part of that text."""
        try:
            text = self.path.read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            sys.exit(f"cannot read {self.path}: {error}")
        before, begin, rest = text.partition(f"<!-- begin {name} -->")
        _, end, after = rest.partition(f"<!-- end {name} -->")
        if not end:
            sys.exit(f"{self.path} has no block from <!-- begin {name} --> to <!-- end {name} -->")
        return before + begin, end + after

    def write_block(self, name: str, block: str) -> None:
        """Prints a block, and replaces the page's block of that name with it."""
        print(f"\n{block}\n", flush=True)
        before, after = self.split_around(name)
        self.path.write_text(f"{before}\n\n{block}\n\n{after}", encoding="utf-8", newline="\n")
