"""Checks the packaged crate with each feature alone, and looks for dependencies that nothing uses.

Working on the output of `cargo package` also shows that it holds every file that a build reads. Dev-dependencies play
no part there, so they cannot turn on a feature that a user would lack.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MANIFEST = tomllib.loads((ROOT / "Cargo.toml").read_text())
TARGET = ROOT / "target"


def unpack() -> Path:
    package = ["cargo", "package", "--quiet", "--locked", "--no-verify", "--allow-dirty", f"--target-dir={TARGET}"]
    subprocess.run(package, cwd=ROOT, check=True)
    name = "{name}-{version}".format(**MANIFEST["package"])
    folder = TARGET / "package" / name
    shutil.rmtree(folder, ignore_errors=True)
    # The archive's times are fixed, and cargo would take a changed file for the one that it has checked.
    subprocess.run(["tar", "--extract", "--touch", f"--file={name}.crate"], cwd=folder.parent, check=True)
    return folder


def compiler_messages(folder: Path, feature: str) -> list[str]:
    """Lists every warning and error. rustc sees one target at a time, so it cannot judge the CLI's dependencies."""
    target = ["--bin=vkserve"] if feature == "cli" else ["--lib", "--", "--warn=unused-crate-dependencies"]
    check = ["cargo", "rustc", "--quiet", "--locked", "--profile=check", "--message-format=json"]
    check += [f"--target-dir={TARGET}", "--no-default-features", f"--features={feature}", *target]
    result = subprocess.run(check, cwd=folder, stdout=subprocess.PIPE, text=True)
    lines = map(json.loads, result.stdout.splitlines())
    found = [line["message"]["rendered"] for line in lines if line["reason"] == "compiler-message"]
    return found or (["cargo failed"] if result.returncode else [])


def unused_crates(crates: Iterable[str], *folders: str) -> list[str]:
    """Reports each crate that no path in these folders begins with, for the crates that rustc cannot judge."""
    code = "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.rs"))
    unused = [crate for crate in crates if not re.search(rf"(?<![\w:]){crate.replace('-', '_')}::", code)]
    return [f"{crate} is not used in {', '.join(folders)}" for crate in unused]


def main() -> None:
    features = MANIFEST["features"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=["", *(name for name in features if name != "default")])
    chosen = parser.parse_args().features
    folder = unpack()

    cli_dependencies = [entry.removeprefix("dep:") for entry in features["cli"] if entry.startswith("dep:")]
    found = unused_crates(cli_dependencies, "src/cli")
    found += unused_crates(MANIFEST["dev-dependencies"], "src", "tests", "examples", "benches")
    for feature in chosen:
        found += [f"With {feature or 'no feature'}: {text}" for text in compiler_messages(folder, feature)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
