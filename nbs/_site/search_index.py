"""The entries that `search.js` ranks: one for each heading. Quarto's own stop at the second level, above the API's."""

import html
import re
from pathlib import Path

import yaml
from pages import FENCE, HEADING

TABS = {"reference": "API", "formats": "Formats", "schemes": "Formats", "benchmarks": "Benchmarks"}
TABS |= {"internals": "Internals", "contributing.md": "Internals"}


def plain(markdown: str) -> str:
    markdown = re.sub(r"\[[^]]*\]\([^)]*\)\{\.source-link\}", "", markdown)
    text = re.sub(r"\]\([^)]*\)|\{[.#][^}]*\}|^:+.*?(?= |$)|^>|[][`*|]|-{3,}", "", markdown, flags=re.M)
    return " ".join(text.split())


def searchable(fence: re.Match, is_source: bool) -> str:
    """The words of a code block, on one line. Of outputs, nothing; of the source, only the names that it defines."""
    if is_source or "html" in fence[2]:
        return " ".join(re.findall(r'id="def-[\w.]+\.(\w+)"', fence[3]))
    return " " + " ".join(fence[3].split())


def search_entries(page: str, markdown: str) -> list[dict]:
    _, front, body = markdown.split("---\n", 2)
    front, tab = yaml.safe_load(front), TABS.get(Path(page).parts[0], "Guides")
    intro, *rest = HEADING.split(FENCE.sub(lambda fence: searchable(fence, tab == "Internals"), body))
    sections = [("", "title-block-header", f"{front.get('description', '')} {intro}")]
    sections += zip(rest[1::5], rest[2::5], rest[4::5], strict=True)
    return [
        {
            "href": f"{page.removesuffix('.md')}.html#{anchor}",
            "title": plain(front["title"]),
            "section": plain(heading),
            "text": html.escape(plain(text), quote=False),  # Quarto shows it as HTML
            "crumbs": [tab, plain(front["title"])],
        }
        for heading, anchor, text in sections
    ]
