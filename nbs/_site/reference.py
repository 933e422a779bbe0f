"""The API reference: each public name of the `__init__.pyi` files, with its signature as the source has it."""

import ast
import re
import textwrap
from pathlib import Path

PACKAGES = {"float_lab": "fl", "float_lab.gpu": "gpu"}
IMPORTS = {"fl": "import float_lab as fl", "gpu": "from float_lab import gpu"}
# A name goes under the first heading whose pattern fits its module.
SECTIONS = {
    "Formats and schemes": r"core\.format|formats|quant\.(scheme|mx|integers|lookup)",
    "Casting, quantising and comparing": r"quant|tools\.compar",
    "Files": r"files|hdf5|tools\.(conver|report)",
    "Plots": r"tools\.(plot|explor)",
    "Kernels": r"gpu\.kernels",
    "Tensors and the device": r"gpu",
    "Settings and tools": r"",
}


def public_names(package: str) -> dict[str, str]:
    """The full name of the definition behind each public name."""
    stub = ast.parse(Path(*package.split("."), "__init__.pyi").read_text("utf-8"))
    return {
        alias.asname: f"{package.rsplit('.', node.level - 1)[0]}.{node.module}.{alias.name}"
        for node in stub.body
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }


def signature(node: ast.FunctionDef, lines: list[str], name: str) -> str:
    """The header of a function, with the comment of each argument."""
    header = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.body[0].lineno - 1]))
    header = re.sub(r"^def \w+", name, header).removesuffix(":").removesuffix(" -> None")
    return "```python\n" + re.sub(r"\(\s*(self|cls)\b(, ?)?", "(", header) + "\n```"


def members(node: ast.ClassDef, lines: list[str]) -> list[str]:
    """The constructor of a class, and a table of its public fields, properties and methods."""
    constructor, rows = [], []
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and not (name := ast.unparse(member.target)).startswith("_"):
            comment = lines[member.lineno - 1].partition("  # ")[2]
            rows.append((name, comment or f"`{ast.unparse(member.annotation)}`"))
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
            constructor = [signature(member, lines, node.name)]
            rows = [row for row in rows if row[0] not in {argument.arg for argument in member.args.args}]
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            for argument in ast.walk(member.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(member.args))
            is_property = any("property" in ast.unparse(d) for d in member.decorator_list)
            rows.append((member.name + f"({arguments})" * (not is_property), ast.get_docstring(member) or ""))
    listed = "\n\n".join(f"`{name}`\n: {' '.join(text.split())}" for name, text in rows if text)
    return [*constructor, f"::: members\n{listed}\n:::"]


def entry(shown: str, full: str, address: str) -> str:
    module, _, name = full.rpartition(".")
    source = Path(*module.split(".")).with_suffix(".py").read_text("utf-8")
    node = next((n for n in ast.parse(source).body if getattr(n, "name", None) == name), None)
    parts = [f"### {shown} {{#{shown}}}", f"[Source and examples]({address}){{.source-link}}"]
    if isinstance(node, ast.FunctionDef):
        parts += [ast.get_docstring(node) or "", signature(node, source.splitlines(), shown)]
    elif isinstance(node, ast.ClassDef):
        parts += [ast.get_docstring(node) or "", *members(node, source.splitlines())]
    else:
        parts.append(ast.get_docstring(ast.parse(source)) or "")
    return "\n\n".join(parts)


def reference_page(package: str, definitions: dict[str, str]) -> str:
    alias = PACKAGES[package]
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name, full in sorted(public_names(package).items()):
        title = next(t for t, pattern in SECTIONS.items() if re.match(pattern, full.removeprefix("float_lab.")))
        sections[title].append(entry(f"{alias}.{name}", full, definitions[full]))
    front = f"---\ntitle: {package}\ndescription: Every public name, after `{IMPORTS[alias]}`.\ntoc-expand: true\n---"
    return "\n\n".join([front, *(f"## {t}\n\n" + "\n\n".join(found) for t, found in sections.items() if found)]) + "\n"
