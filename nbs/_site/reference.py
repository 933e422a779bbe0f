"""The API reference: each public name of the `__init__.pyi` files, as `float_lab.display.help` reads it."""

import ast
import importlib
import inspect
import re
import textwrap
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from float_lab.display.help import TERM, Argument, entry_of, terms_of

PACKAGES = {"float_lab": "fl", "float_lab.gpu": "gpu", "float_lab.models": "models"}
IMPORTS = {"fl": "import float_lab as fl", "gpu": "from float_lab import gpu", "models": "from float_lab import models"}
OPTIONS = "toc-expand: true\ncode-overflow: wrap\nfrom: markdown-smart"  # a choice keeps its straight quotes
# Members that other modules of the package need, and users do not.
INTERNAL = re.compile(
    r"Layout\.(check_count|shaped|leads|whole_runs|groups_in|run_of_blocks|matrix_rows)|Writer\.(write|packed|plain)"
    r"|\w+\.(checked_method|for_input|magnitude_mask|nan_is_negative_zero|grid|data_size)|ErrorStats\.of"
)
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


def call(name: str, function: Any, arguments: list[Argument]) -> str:
    """How a function is called, without the types, which stand beside each argument."""
    parameters, words = inspect.signature(function).parameters, []
    for each in arguments:
        is_keyword = parameters[each.name.lstrip("*")].kind == inspect.Parameter.KEYWORD_ONLY
        words += ["*"] * (is_keyword and not any(word.startswith("*") for word in words))
        words.append(each.name + f"={each.default}".replace("'", '"') * bool(each.default))
    return f"{name}({', '.join(words)})"


def definition_list(rows: list[tuple[str, str]], title: str = "") -> list[str]:
    items = [f"{label}\n: {textwrap.indent(text, '  ').lstrip()}" for label, text in rows]
    return [*[f"**{title}**"] * bool(title), "::: members", *items, ":::"] if rows else []


def argument_rows(arguments: list[Argument]) -> list[tuple[str, str]]:
    def kind(each: Argument) -> str:
        annotation = re.sub(r"[\[\]|*]", r"\\\g<0>", each.annotation.replace("os.PathLike[str]", "Path"))
        return f"[(*{annotation}*)]{{.type}} " * (annotation not in ("", "Any", "Seed"))  # their texts say more

    return [(f"`{each.name}`", kind(each) + each.text) for each in arguments if each.text]


def member_row(name: str, member: Any, package: str) -> tuple[str, str]:
    found = entry_of(member, package)
    label = call(name, member, found.arguments) if callable(member) else name
    arguments = "\n".join(f"- {name}: {text}" for name, text in argument_rows(found.arguments))
    return f"`{label}`", "\n\n".join(filter(None, [found.text, arguments, example(found.example)]))


def example(text: str) -> str:
    return text and f"```{{.python .example}}\n{text}\n```"


def entry(package: str, name: str, address: str) -> str:
    thing, shown = getattr(importlib.import_module(package), name), f"{PACKAGES[package]}.{name}"
    found = entry_of(thing if callable(thing) else type(thing), package)
    if is_dataclass(thing) and not found.arguments and f"{shown}(" in found.example:  # one that users make themselves
        taken = [each for each in found.fields if each.name in inspect.signature(thing).parameters]
        found = found._replace(arguments=taken, fields=[each for each in found.fields if each not in taken])
    text, *raises = re.split(r"\n\n(?=Raises )", found.text, maxsplit=1)
    parts = [f"### {shown} {{#{shown}}}", f"[Source and examples]({address}){{.source-link}}", text]
    if found.arguments or inspect.isfunction(thing):
        returns = f" -> {found.returns}" * (found.returns not in ("", "None", "Any"))
        signature = textwrap.fill(call(shown, thing, found.arguments) + returns, 100, subsequent_indent="    ")
        parts += [f"```python\n{signature}\n```", *definition_list(argument_rows(found.arguments))]
    parts += definition_list(argument_rows(found.fields), "Attributes")
    parts += [*(text.replace("Raises", "**Raises**", 1) for text in raises), example(found.example)]
    members = [
        member_row(*each, package) for each in found.members.items() if not INTERNAL.fullmatch(f"{name}.{each[0]}")
    ]
    return "\n\n".join(parts + definition_list(members, "Methods and properties"))


def with_terms(text: str, terms: dict[str, str]) -> str:
    """`text` with a link for each term in brackets, and a last section that defines them."""
    used = {name for name in TERM.findall(text) if name in terms}
    used |= {name for each in used for name in TERM.findall(terms[each]) if name in terms}
    anchors = {name: "term-" + name.lower().replace(" ", "-") for name in terms if name in used}
    sections = [f"### {name} {{#{anchor}}}\n\n{terms[name]}" for name, anchor in anchors.items()]
    parts = re.split(r"(^ *```.*?^ *```)", "\n\n".join([text, "## Terms", *sections]), flags=re.M | re.S)
    for i in range(0, len(parts), 2):
        parts[i] = TERM.sub(lambda m: f"{m[0]}(#{anchors[m['term']]})" if m["term"] in used else m[0], parts[i])
    return "".join(parts)


def reference_page(package: str, definitions: dict[str, str]) -> str:
    alias = PACKAGES[package]
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name, full in sorted(public_names(package).items()):
        title = next(t for t, pattern in SECTIONS.items() if re.match(pattern, full.removeprefix("float_lab.")))
        sections[title].append(entry(package, name, definitions[full]))
    summary = f"Every public name, after `{IMPORTS[alias]}`."
    front = f"---\ntitle: {package}\ndescription: {summary}\n{OPTIONS}\n---"
    imports = ["import numpy as np", *["import torch"] * (alias == "models"), IMPORTS["fl"], IMPORTS[alias]]
    intro = (
        "`help()`, and `?` in Jupyter, give the same text. Besides the errors that an entry names, an argument of the "
        "wrong type raises `TypeError`, and one with a wrong value `ValueError`. The examples start from:\n\n"
        "```python\n" + "\n".join(dict.fromkeys(imports)) + "\n```"
    )
    body = "\n\n".join(f"## {title}\n\n" + "\n\n".join(found) for title, found in sections.items() if found)
    return f"{front}\n\n{intro}\n\n{with_terms(body, terms_of(package))}\n"
