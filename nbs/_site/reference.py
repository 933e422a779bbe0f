"""The API reference: each public name of the `__init__.pyi` files, with its signature as the source has it."""

import ast
import inspect
import pydoc
import re
import textwrap
from pathlib import Path

PACKAGES = {"float_lab": "fl", "float_lab.gpu": "gpu", "float_lab.models": "models"}
IMPORTS = {"fl": "import float_lab as fl", "gpu": "from float_lab import gpu", "models": "from float_lab import models"}
# A name goes under the first heading whose pattern fits its module.
SECTIONS = {
    "Formats and schemes": r"core\.(format|element)|formats|schemes",
    "Casting, quantising and comparing": r"quant|core\.errors|conversion\.(compar|bound_costs)",
    "Files": r"files|hdf5|conversion|differences",
    "torch models": r"models",
    "Plots": r"tools\.(plot|explor)",
    "Array functions": r"gpu\.ops\.(functions|statistics|lookups|joining)",
    "Neural networks": r"gpu\.nn",
    "Kernels": r"gpu\.(ops|codec|matmul|resize)",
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


def find(full: str) -> tuple[ast.stmt | ast.Module, list[str]]:
    """The definition of a function or class, or the module of anything else, and the lines of its file."""
    module, _, name = full.rpartition(".")
    source = Path(*module.split(".")).with_suffix(".py").read_text("utf-8")
    tree = ast.parse(source)
    return next((node for node in tree.body if getattr(node, "name", None) == name), tree), source.splitlines()


def members(full: str, definitions: dict[str, str]) -> dict[str, tuple[str, str]]:
    """The label and text of each public field, property and method of a class, inherited ones included."""
    node, lines = find(full)
    rows = {}
    for base in node.bases:
        for inherited in (other for other in definitions if other.endswith(f".{ast.unparse(base)}")):
            rows |= members(inherited, definitions)
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            name, comment = ast.unparse(member.target), lines[member.lineno - 1].partition("  # ")[2]
            default = f" = {member.value.value!r}" if isinstance(member.value, ast.Constant) else ""
            rows[name] = name, f"`{ast.unparse(member.annotation)}{default}` {comment}"
        elif isinstance(member, ast.FunctionDef) and (text := ast.get_docstring(member)):
            for argument in ast.walk(member.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(member.args))
            is_property = any("property" in ast.unparse(d) for d in member.decorator_list)
            rows[member.name] = member.name + f"({arguments})" * (not is_property), " ".join(text.split())
    return {name: row for name, row in rows.items() if not name.startswith("_")}


def entry(shown: str, full: str, definitions: dict[str, str]) -> str:
    node, lines = find(full)
    parts = [f"### {shown} {{#{shown}}}", f"[Source and examples]({definitions[full]}){{.source-link}}"]
    if isinstance(node, ast.Module) and inspect.isfunction(made := pydoc.locate(full)):  # one that a factory made
        call = f"{shown}({', '.join(inspect.signature(made).parameters)})"
        return "\n\n".join([*parts, inspect.getdoc(made) or "", f"```python\n{call}\n```"])
    parts.append(ast.get_docstring(node) or "")
    if isinstance(node, ast.FunctionDef):
        parts.append(signature(node, lines, shown))
    elif isinstance(node, ast.ClassDef):
        rows = members(full, definitions)
        for constructor in (member for member in node.body if getattr(member, "name", None) == "__init__"):
            parts.append(signature(constructor, lines, shown))
            for argument in constructor.args.args:
                rows.pop(argument.arg, None)
        parts += ["::: members", *(f"`{label}`\n: {text}" for label, text in rows.values()), ":::"]
    return "\n\n".join(parts)


def reference_page(package: str, definitions: dict[str, str]) -> str:
    alias = PACKAGES[package]
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name, full in sorted(public_names(package).items()):
        title = next(t for t, pattern in SECTIONS.items() if re.match(pattern, full.removeprefix("float_lab.")))
        sections[title].append(entry(f"{alias}.{name}", full, definitions))
    summary = f"Every public name, after `{IMPORTS[alias]}`."
    front = f"---\ntitle: {package}\ndescription: {summary}\ntoc-expand: true\ncode-overflow: wrap\n---"
    return "\n\n".join([front, *(f"## {t}\n\n" + "\n\n".join(found) for t, found in sections.items() if found)]) + "\n"
