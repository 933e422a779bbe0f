"""Build the site in _docs/ from the notebooks and their stored outputs.

`nbdev-docs` would run every cell that has an import, and link to a public address, which this project lacks.
"""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pages
from reference import PACKAGES, reference_page
from search_index import search_entries

STAGE, SITE = Path("_proc/pages"), Path("_docs")


def stage(folder: Path) -> dict[str, str]:
    """Write the Quarto project. Returns the Markdown of each page, by its path."""
    (folder / "pictures").mkdir(parents=True)
    for setting in ("_quarto.yml", "nbs/_site/theme.scss", "nbs/_site/search.html"):
        shutil.copy(setting, folder)
    definitions, parts, texts = pages.find_definitions(), {}, {}
    public = pages.public_targets()
    every_name = pages.source_targets(definitions) | public
    for source in pages.sources():
        parts.setdefault(pages.place(source)[0], []).append(source)
    for order, page in enumerate(parts):
        targets = every_name if page.startswith("internals/") else public
        texts[page] = pages.page_markdown(page, parts[page], order, folder / "pictures", targets)
    for package in PACKAGES:
        page = f"reference/{package}.md"
        text = pages.with_site_links(reference_page(package, definitions), pages.NBS / page)
        texts[page] = pages.with_heading_ids(text)
    for page, text in texts.items():
        (folder / page).parent.mkdir(exist_ok=True)
        (folder / page).write_text(text, "utf-8")
    return texts


def render(number: int, share: list[str]) -> Path:
    """Render some pages in a copy of the project, since two Quartos cannot share one. Returns their site."""
    copy = STAGE.with_name(str(number))
    shutil.copytree(STAGE, copy, copy_function=os.link)
    subprocess.run(["quarto", "render", *share, "--log-level", "warning"], cwd=copy, check=True)
    return copy / "_site"


def build(texts: dict[str, str], workers: int) -> None:
    """Share the folders among the workers and merge their sites."""
    # Whole folders, because Quarto reads the project again for each name that it is given.
    work: dict[str, int] = {}
    for page, text in texts.items():
        work[Path(page).parts[0]] = work.get(Path(page).parts[0], 0) + 30_000 + len(text)  # a start, then the text
    shares: list[list[str]] = [[] for _ in range(min(workers, 3))]
    for name in sorted(work, key=lambda name: -work[name]):
        min(shares, key=lambda share: sum(map(work.get, share))).append(name)
    shares.sort(key=lambda share: "index.md" in share)  # last, to replace the redirect that the others write
    with ThreadPoolExecutor(len(shares)) as pool:
        sites = list(pool.map(render, range(len(shares)), shares))
    shutil.rmtree(SITE, ignore_errors=True)
    for site in sites:
        shutil.copytree(site, SITE, dirs_exist_ok=True)
    entries = [entry for page, text in texts.items() for entry in search_entries(page, text)]
    (SITE / "search.json").write_text(json.dumps(entries))


if __name__ == "__main__":
    shutil.rmtree(STAGE.parent, ignore_errors=True)
    build(stage(STAGE), os.cpu_count() or 1)
    print(f"The site is in {SITE}/. `make docs-serve` shows it, with search.")
