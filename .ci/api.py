"""Builds the Rust API's documentation without a warning, and compares what it declares with api.txt.

The declarations are read from rustdoc's pages, which takes no second build and no nightly compiler.
"""

import argparse
import difflib
import html
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SNAPSHOT = ROOT / ".ci/api.txt"
PAGES = ROOT / "target/doc/vkserve"

DECLARATION = re.compile(r'<(pre|h3|h4) class="(?:rust item-decl|code-header)">(.*?)</\1>', re.DOTALL)
RE_EXPORT = re.compile(r"<code>(pub use .*?)</code>")
# The last part of a page lists what other crates implement.
FOREIGN = re.compile(r'<h2 id="(?:blanket-implementations|aliased-type).*', re.DOTALL)
# The compiler's own markers, which no program can name.
UNSTABLE = re.compile(r"\b(Freeze|UnsafeUnpin|StructuralPartialEq) for ")


def plain_text(markup: str) -> str:
    spaced = re.sub("</?div", " <", markup)
    text = html.unescape(re.sub(r"<[^>]*>", "", spaced))
    text = " ".join(text.replace("ⓘ", "").split())
    return text.replace("( ", "(").replace(", )", ")").removesuffix(",")


def declarations(page: Path) -> list[str]:
    """Lists the item, its own methods, and the traits that it has. A trait's methods follow from the trait."""
    item: list[str] = []
    methods: list[str] = []
    traits: list[str] = []
    for tag, markup in DECLARATION.findall(FOREIGN.sub("", page.read_text())):
        text = plain_text(markup)
        if tag == "pre":
            item += filter(None, map(plain_text, re.sub(r"<summary.*?</summary>", "", markup).splitlines()))
        elif tag == "h3" and " for " in text:
            traits.append(text)
        elif text.startswith("type "):
            traits[-1] += f" {{ {text} }}"
        elif text.startswith("pub "):
            methods.append(text)
    return item + sorted(methods) + sorted(text for text in traits if not UNSTABLE.search(text))


def listing() -> list[str]:
    lines = []
    for page in sorted(PAGES.rglob("*.html")):
        path = list(page.parent.relative_to(PAGES.parent).parts)
        if page.name == "index.html":
            found = list(map(plain_text, RE_EXPORT.findall(page.read_text())))
        else:
            # A page under a private module only redirects, and declares nothing.
            path.append(page.stem.rpartition(".")[2])
            found = declarations(page)
        lines += [f"{'::'.join(path)}  {text}\n" for text in found]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="write api.txt anew")
    update = parser.parse_args().update

    document = ["cargo", "doc", "--quiet", "--locked", "--no-deps", "--lib", "--target-dir=target"]
    if subprocess.run(document, cwd=ROOT, env=os.environ | {"RUSTDOCFLAGS": "--deny warnings"}).returncode:
        sys.exit(1)
    found = listing()
    if update:
        SNAPSHOT.write_text("".join(found))
    elif changes := "".join(difflib.unified_diff(SNAPSHOT.read_text().splitlines(keepends=True), found, n=0)):
        sys.exit(f"{changes}The public API has changed. If that is meant, run `python3 .ci/api.py --update`.")


if __name__ == "__main__":
    main()
