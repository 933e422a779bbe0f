"""Which notebooks and files make up each page of the site, and the links between them.

A page for users is one notebook or Markdown file. A package of annotated source is one page, with a section for each
notebook: most of Quarto's time goes on starting a page, so that takes a third as long.
"""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from cells import defined_names, module_of, notebook_markdown
from fastcore.nbio import read_nb
from reference import PACKAGES, public_names

NBS = Path("nbs")
USER_FOLDERS = {".", "guides", "formats", "schemes", "benchmarks"}
ROOT_FILES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
FENCE = re.compile(r"^(`{3,})([^\n]*)\n(.*?)^\1$", re.M | re.S)
HEADING = re.compile(r"^(#+) (.+?)(?: \{#([^} ]+)([^}]*)\})?$", re.M)
LINK = re.compile(r"(?<=\]\()([^():#\s]+\.(?:ipynb|md)|(?=#))(#[^()\s]+)?(?=\))")
# Headings and links are matched so that they stay as they are.
MENTION = re.compile(r"^#+ [^\n]*|\[[^\]\n]*\]\(|`(?P<name>[\w.]+)(?:\(\))?`|`[^`\n]*`", re.M)


def sources() -> list[Path]:
    """Every file that the site shows, in reading order."""
    found = [path for path in NBS.rglob("*") if path.suffix in (".ipynb", ".md") and "/." not in path.as_posix()]
    return [*sorted(found, key=lambda path: (path.stem != "index", path)), *map(Path, ROOT_FILES)]


def place(source: Path) -> tuple[str, str]:
    """The page that shows a file, and its section there, if it shares the page with others."""
    if source.name in ROOT_FILES:
        return ROOT_FILES[source.name], ""
    inner = source.relative_to(NBS)
    if inner.parent.as_posix() in USER_FOLDERS:
        return inner.with_suffix(".md").as_posix(), ""
    name = re.sub(r"^\d+_", "", inner.stem)
    return f"internals/{'.'.join(inner.parent.parts)}.md", "" if name == "index" else f"source-{name}"


def address(source: Path, fragment: str = "") -> str:
    page, section = place(source)
    return f"/{page}#{'-'.join(filter(None, (section, fragment)))}".removesuffix("#")


def in_prose(markdown: str, change: Callable[[str], str]) -> str:
    """Apply a change to everything but the code blocks and raw HTML."""
    parts, done = [], 0
    for fence in FENCE.finditer(markdown):
        parts += [change(markdown[done : fence.start()]), fence[0]]
        done = fence.end()
    return "".join([*parts, change(markdown[done:])])


def with_site_links(markdown: str, source: Path) -> str:
    """Turn links to files, which work in Jupyter and in a repository, into links to the pages that show them."""

    def site_link(link: re.Match) -> str:
        target = NBS / link[1][1:] if link[1].startswith("/") else source.parent / (link[1] or source.name)
        target = Path(os.path.normpath(target))
        return address(target, (link[2] or "")[1:]) if target.exists() else link[0]

    return in_prose(markdown, lambda prose: LINK.sub(site_link, prose))


def with_heading_ids(markdown: str, section: str = "") -> str:
    """Give each heading an id. In a section of a page, the headings go one level down and take its name."""
    seen: list[str] = []

    def heading(match: re.Match) -> str:
        slug = match[3] or re.sub(r"[^\w.-]", "", match[2].lower().replace(" ", "-"))
        if section:
            slug = section if match[1] == "#" else f"{section}-{slug}"
        seen.append(slug)
        repeat = f"-{seen.count(slug)}" * (seen.count(slug) > 1)
        return f"{match[1]}{'#' * bool(section)} {match[2]} {{#{slug}{repeat}{match[4] or ''}}}"

    return in_prose(markdown, lambda prose: HEADING.sub(heading, prose))


def find_definitions() -> dict[str, str]:
    """The address of each exported definition, by its full name."""
    found = {}
    for source in (source for source in sources() if source.suffix == ".ipynb"):
        cells = read_nb(source).cells
        for name in (f"{module_of(cells)}.{name}" for cell in cells for name in defined_names(cell)):
            found[f"float_lab.{name}"] = f"/{place(source)[0]}#def-{name}"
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
    """Link the names that the prose mentions."""

    def link(mention: re.Match) -> str:
        return f"[{mention[0]}]({targets[mention['name']]})" if mention["name"] in targets else mention[0]

    return in_prose(markdown, lambda prose: MENTION.sub(link, prose))


def source_markdown(source: Path, pictures: Path) -> str:
    if source.suffix == ".md":
        return source.read_text("utf-8")
    return notebook_markdown(source, pictures, show_imports=not place(source)[0].startswith("internals/"))


def page_markdown(page: str, parts: list[Path], order: int, pictures: Path, targets: dict[str, str]) -> str:
    """A whole page. The title and the `>` summary of its first part become its heading."""
    texts = [with_site_links(source_markdown(part, pictures), part) for part in parts]
    opening = re.match(r"# (.*)\n\n(?:> ((?:.+\n?)+))?", texts[0])
    front = {"title": opening[1], "description": (opening[2] or "").replace("\n>", "").strip(), "order": order}
    texts[0] = texts[0][opening.end() :]
    if page == "index.md":  # the README goes on from the home page's picture, without its own title
        texts[1] = texts[1].partition("\n")[2]
    texts = [with_heading_ids(linked(text, targets), place(part)[1]) for text, part in zip(texts, parts, strict=True)]
    header = "".join(f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in front.items() if value != "")
    return "\n\n".join([f"---\n{header}---", *texts]) + "\n"
