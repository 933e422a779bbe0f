"""The site's pages as they go to Quarto, and the snippets that they show."""

import contextlib
import importlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "nbs/_site"))
build_site, cells, pages = map(importlib.import_module, ("build_site", "cells", "pages"))

# The files whose snippets people paste.
MANUAL = [
    path.relative_to(ROOT)
    for folder in ("guides", "formats", "schemes")
    for path in sorted(ROOT.glob(f"nbs/{folder}/*"))
    if path.suffix in (".ipynb", ".md")
]


def stage(folder):
    with contextlib.chdir(ROOT):
        return build_site.stage(folder)


def shown(source, pictures):
    """What the site shows of one file."""
    with contextlib.chdir(ROOT):
        return pages.source_markdown(source, pictures)


def snippets(markdown):
    """The classes and the text of each block of Python or of shell commands."""
    blocks = ((re.findall(r"\w+", found[2]), found[3]) for found in pages.FENCE.finditer(markdown))
    return [(classes, text) for classes, text in blocks if {"python", "sh"} & {*classes}]
