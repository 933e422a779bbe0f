"""A notebook's cells and their stored outputs, as Markdown for Quarto."""

import ast
import base64
import hashlib
import html
import re
from pathlib import Path

from fastcore.nbio import read_nb
from PIL import Image

DIRECTIVE = re.compile(r"^#\| *([\w-]+):? *(.*)\n?", re.M)
ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
PICTURES = {"image/png": "png", "image/jpeg": "jpg"}
WIDGET = "application/vnd.jupyter.widget-view+json"


def directives(cell) -> dict[str, str]:
    return dict(DIRECTIVE.findall(cell.source)) if cell.cell_type == "code" else {}


def defined_names(cell) -> list[str]:
    """The functions, classes and constants that a cell exports."""
    if not {"export", "exports", "exporti"} & directives(cell).keys():
        return []
    names = []
    for node in ast.parse(cell.source).body:
        targets = [node, *getattr(node, "targets", []), getattr(node, "target", None)]
        names += [name for target in targets if (name := getattr(target, "name", getattr(target, "id", None)))]
    return names


def module_of(cells: list) -> str | None:
    return next((name for cell in cells if (name := directives(cell).get("default_exp"))), None)


def pasteable(source: str) -> str:
    """The same code for an interactive prompt, where an empty line, and nothing else, ends a block."""
    lines = source.splitlines()
    for node in reversed(ast.parse(source).body):
        if hasattr(node, "body") or isinstance(node, ast.Match):
            start, end = node.lineno, node.end_lineno
            lines[start:end] = [line or "    " for line in lines[start:end]] + [""] * any(lines[end : end + 1])
    return "\n".join(lines)


def raw_html(text: str) -> str:
    return f"````{{=html}}\n{text}\n````"


def code_block(source: str) -> str:
    """A `%%sh` cell is shown as plain commands. The class `fails` marks one that is meant to exit with an error."""
    first, _, commands = source.partition("\n")
    if first.startswith("%%sh"):
        return f"````{{.sh{' .fails' * ('--no-raise-error' in first)}}}\n{commands}\n````"
    return f"````python\n{pasteable(source)}\n````"


def picture_html(data: bytes, suffix: str, alt: str, folder: Path) -> str:
    """A picture that links to itself, so that it can be seen at its full size."""
    name = f"{hashlib.sha1(data).hexdigest()[:12]}.{suffix}"
    (folder / name).write_bytes(data)
    address = f"/{folder.name}/{name}"
    kind = "plot wide" if suffix == "png" and Image.open(folder / name).width > 700 else "plot"
    return f'<a href="{address}"><img class="{kind}" src="{address}" alt="{html.escape(alt)}"></a>'


def output_markdown(output: dict, alt: str, pictures: Path) -> str:
    data = output.get("data", {"text/plain": output.get("text", "")})
    if "text/markdown" in data:
        return "".join(data["text/markdown"])
    if kind := next((kind for kind in PICTURES if kind in data), None):
        shown = picture_html(base64.b64decode("".join(data[kind])), PICTURES[kind], alt, pictures)
    elif "text/html" in data:
        shown = "".join(data["text/html"])
    else:
        text = ANSI.sub("", "".join(data.get("text/plain", ""))).rstrip()
        if not text or WIDGET in data:  # a widget needs a running kernel
            return ""
        shown = f"<pre>{html.escape(text)}</pre>"
    return raw_html(f'<div class="cell-output">{shown}</div>')


def code_markdown(cell, module: str | None, show_imports: bool) -> list[str]:
    marks, names = directives(cell), defined_names(cell)
    only_imports = not names and any(mark.startswith("export") for mark in marks)
    if marks.get("echo") == "false" or (only_imports and not show_imports):
        return []
    code = code_block(DIRECTIVE.sub("", cell.source))
    if not names and marks.get("code-fold") != "true":
        return [code]
    listed = ", ".join(f"<code>{name}</code>" for name in names[:4]) + ", …" * (len(names) > 4)
    anchors = "".join(f'<span class="definition" id="def-{module}.{name}"></span>' for name in names)
    summary = f"<summary>{f'Source of {listed}' if names else 'Code'}</summary>"
    opening = f'{anchors}<details class="code-fold"{" open" * ("exports" in marks)}>{summary}'
    return [raw_html(opening), code, raw_html("</details>")]


def notebook_markdown(path: Path, pictures: Path, show_imports: bool) -> str:
    """What the site shows of a notebook. Its pictures go into the folder `pictures`."""
    cells, parts = read_nb(path).cells, []
    module = module_of(cells)
    for cell in cells:
        marks = directives(cell)
        if cell.cell_type == "markdown":
            parts.append(cell.source)
        elif not {"hide", "default_exp"} & marks.keys():
            parts += code_markdown(cell, module, show_imports)
            alt = marks.get("fig-alt", "").strip('"')
            parts += [output_markdown(output, alt, pictures) for output in cell.outputs]
    return "\n\n".join(parts)
