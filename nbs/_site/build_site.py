"""Build the site in _docs/ from the notebooks and their stored outputs.

`nbdev-docs` would run every cell that has an import, and link to a public address, which this project lacks.
"""

import ast
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastcore.nbio import mk_cell, read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import strip_ansi
from reference import PACKAGES, public_names, reference_page

NBS, STAGE, SITE = Path("nbs"), Path("_proc/pages"), Path("_docs")
# Code blocks, headings and links are matched so that they stay as they are.
MENTION = re.compile(r"^```.*?^```|^#+ [^\n]*|\[[^\]\n]*\]\(|`(?P<name>[\w.]+)(?:\(\))?`|`[^`\n]*`", re.M | re.S)


def is_exported(cell) -> bool:
    return cell.cell_type == "code" and bool({"export", "exports", "exporti"} & cell.directives.keys())


def defined_names(cell) -> list[str]:
    """The functions, classes and constants that an exported cell defines."""
    names = []
    for node in ast.parse(cell.source).body:
        targets = [node, *getattr(node, "targets", []), getattr(node, "target", None)]
        names += [name for target in targets if (name := getattr(target, "name", getattr(target, "id", None)))]
    return names


def find_definitions(pages: list[Path]) -> dict[str, str]:
    """The address of each exported definition, by its full name."""
    found = {}
    for page in pages:
        cells = read_nb(NBS / page).cells
        module = next((c.directives["default_exp"] for c in cells if "default_exp" in c.directives), None)
        for cell in filter(is_exported, cells):
            found |= {f"float_lab.{module}.{name}": f"/{page}#def-{name}" for name in defined_names(cell)}
    return found


def is_distinctive(name: str) -> bool:
    """Whether a name is unlikely to mean something else, as `scale`, `tensor` and `T` mostly do."""
    return bool(re.search("[A-Z][a-z]|[^_]_", name))


def source_targets(definitions: dict[str, str]) -> dict[str, str]:
    """The source of each name that only one module defines."""
    names = [full.rpartition(".")[2] for full in definitions]
    found = zip(names, definitions.values(), strict=True)
    return {name: address for name, address in found if names.count(name) == 1 and is_distinctive(name)}


def public_targets() -> dict[str, str]:
    """The reference entry of each public name, with its prefix and without."""
    targets = {}
    for package, alias in PACKAGES.items():
        for name in public_names(package):
            address = targets[f"{alias}.{name}"] = f"/reference/{package}.md#{alias}.{name}"
            if is_distinctive(name):
                targets.setdefault(name, address)
    return targets


def linked(markdown: str, targets: dict[str, str]) -> str:
    return MENTION.sub(lambda m: f"[{m[0]}]({targets[m['name']]})" if m["name"] in targets else m[0], markdown)


def raw_html(html: str) -> str:
    return f"```{{=html}}\n{html}\n```"


def site_cells(cell, targets: dict[str, str]) -> list:
    """What stands on the site for one cell of a notebook."""
    if cell.cell_type == "markdown":
        return [mk_cell(linked(cell.source, targets), "markdown")]
    directives = set(cell.directives)
    if directives & {"hide", "default_exp"} or re.search(r"^show_doc\(", cell.source, re.M):
        return []
    exported = is_exported(cell)
    cell.source = re.sub(r"^#\| *(export[si]?|slow)\b.*\n", "", cell.source, flags=re.M)
    for data in (output.get("data", {}) for output in cell.outputs):
        if "text/html" in data:  # for which Quarto would fetch jQuery and RequireJS from the network
            data["text/markdown"] = raw_html(data.pop("text/html"))
    if not exported:
        return [cell]
    if not (names := defined_names(cell)):
        return []  # only imports
    summary = "Source of " + ", ".join(f"`{name}`" for name in names[:4]) + ", …" * (len(names) > 4)
    fold = "show" if "exports" in directives else "true"
    cell.source = f'#| code-fold: {fold}\n#| code-summary: "{summary}"\n{cell.source}'
    anchors = "".join(f'<span class="definition" id="def-{name}"></span>' for name in names)
    return [mk_cell(raw_html(anchors), "markdown"), cell]


def stage_notebook(page: Path, order: int, targets: dict[str, str]) -> None:
    nb = read_nb(NBS / page)
    title, *cells = nb.cells
    # nbdev takes the title and the summary from the first cell, and would drop what follows them.
    heading, summary, *rest = title.source.split("\n\n", 2)
    cells = [*(mk_cell(text, "markdown") for text in rest), *cells]
    nb.cells = [mk_cell(f"{heading}\n\n{summary}\n\n- order: {order}", "markdown")]
    nb.cells += [shown for cell in cells for shown in site_cells(cell, targets)]
    NBProcessor(nb=nb, procs=[FrontmatterProc, strip_ansi], rm_directives=False).process()
    (STAGE / page).parent.mkdir(parents=True, exist_ok=True)
    write_nb(nb, STAGE / page)


def stage() -> None:
    """Write the Quarto project: its settings, a page for each notebook, and the API reference."""
    pages = [path.relative_to(NBS) for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    pages.sort(key=lambda page: (page.stem != "index", page))
    definitions = find_definitions(pages)
    public, sources = public_targets(), source_targets(definitions)
    shutil.rmtree(STAGE.parent, ignore_errors=True)
    (STAGE / "reference").mkdir(parents=True)
    shutil.copy("_quarto.yml", STAGE)
    shutil.copy(NBS / "_site/theme.scss", STAGE)
    for order, page in enumerate(pages):
        stage_notebook(page, order, public if page.parts[0] == "guides" else sources | public)
    for package in PACKAGES:
        (STAGE / f"reference/{package}.md").write_text(reference_page(package, definitions), "utf-8")


def render(parts: list[str]) -> Path:
    """Render some folders in a copy of the project, since two Quartos cannot share one. Returns their site."""
    copy = STAGE.with_name(parts[0])
    shutil.copytree(STAGE, copy)
    subprocess.run(["quarto", "render", *parts, "--log-level", "warning"], cwd=copy, check=True)
    return copy / "_site"


def build(workers: int) -> None:
    """Share the pages among the workers and merge their sites."""
    # Whole folders, because Quarto reads the project again for each name that it is given.
    folders = sorted(filter(Path.is_dir, STAGE.iterdir()), key=lambda folder: -len(list(folder.rglob("*"))))
    shares: list[list[Path]] = [[] for _ in folders[:workers]]
    for folder in folders:
        min(shares, key=lambda share: sum(len(list(f.rglob("*"))) for f in share)).append(folder)
    shares[-1].append(STAGE / "index.ipynb")  # last, to replace the redirect that the others write in its place
    with ThreadPoolExecutor(workers) as pool:
        sites = list(pool.map(render, [[path.name for path in share] for share in shares]))
    shutil.rmtree(SITE, ignore_errors=True)
    for site in sites:
        shutil.copytree(site, SITE, dirs_exist_ok=True)
    entries = [entry for site in sites for entry in json.loads((site / "search.json").read_bytes())]
    (SITE / "search.json").write_text(json.dumps(entries))


if __name__ == "__main__":
    stage()
    build(os.cpu_count() or 1)
    print(f"The site is in {SITE}/. `make docs-serve` shows it, with search.")
