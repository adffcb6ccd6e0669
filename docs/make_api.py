"""Writes docs/api.md from the docstrings. `make api` runs it, and a test keeps the page current."""

import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import griffe

ROOT = pathlib.Path(__file__).parents[1]
MODULES = ("optimizers", "learners", "configs", "configs.byte_lm", "configs.pods")
# The other public methods override Pax's, and keep their meaning.
METHODS = {
    "Guard": "init reject_sub_batch record_sub_batch reject_window record_window".split(),
    "Learner": ["get_grad_norm_valid_step", "scale_gradients"],
}
HEADER = """\
# API reference

These names, the [commands](runs.md#commands) and the [summary keys](pax.md#summaries) are public,
and stay compatible in later releases. Modules whose names start with `_` are not public.
[How it works](how-it-works.md) explains the terms. This page is generated from the docstrings.
"""


def public() -> Iterator[tuple[str, list[Any]]]:
    """Each public module's name, and the functions and classes that it exports."""
    package = griffe.load("paxclip", search_paths=[ROOT / "src"], docstring_parser="google")
    for path in MODULES:
        module = package[path]
        names = [*module.exports, *["ShardedStaticAccumulator"] * (path == "optimizers")]
        yield module.path, [module[name] for name in sorted(names, key=str.lower)]


def fields(member: Any) -> list[tuple[str, Any]]:
    """The names and defaults of a function's parameters, or of a class's fields."""
    if member.is_function or "__init__" in member.members:
        stars = {"variadic keyword": "**", "variadic positional": "*"}
        found = []
        for each in member.parameters:
            is_starred = any(name.startswith("*") for name, _ in found)
            if each.kind.value == "keyword-only" and not is_starred:
                found.append(("*", None))
            star = stars.get(each.kind.value, "")
            found += [(star + each.name, None if star else each.default)] * (each.name != "self")
        return found
    attributes = member.attributes.values()
    return [(a.name, a.value) for a in attributes if a.annotation and not a.name.startswith("_")]


def _signature(member: Any) -> str:
    parts = [
        name + (f"={default}" if default is not None else "") for name, default in fields(member)
    ]
    bases = [str(base) for base in member.bases] if member.is_class else []
    if member.is_class and not (bases in ([], ["NamedTuple"]) and parts and member.name != "Guard"):
        own = f"{member.name}({', '.join(_public_bases(member))})" if bases else member.name
        return "\n    ".join([f"class {own}", *(part for part in parts if part != "*")])
    line = f"{member.name}({', '.join(parts)})"
    return "\n    ".join(textwrap.wrap(line, 96, break_long_words=False, break_on_hyphens=False))


def _public_bases(member: Any) -> list[str]:
    """The base classes, with those of paxclip's private mixins in the mixins' place."""
    found = []
    for base in member.bases:
        path = base.canonical_path
        if not path.startswith("paxclip."):
            found.append(path)
        elif path.endswith(".Learner"):
            found.append("Learner")
        elif len(member.bases) == 1:
            found += _public_bases(member.modules_collection[path])
    return found


def _items(title: str, items: Iterator[tuple[str, str]]) -> str:
    lines = (
        textwrap.fill(
            f"- `{name}`: {' '.join(text.split())}",
            100,
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        for name, text in items
    )
    return "\n".join([f"**{title}**", "", *lines])


def _section(section: Any) -> str:
    kind, value = section.kind.value, section.value
    if kind == "text":
        return re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", value)
    if kind == "returns":
        text = " ".join(" ".join(each.description for each in value).split())
        return textwrap.fill(f"**Returns:** {text}", 100, break_on_hyphens=False)
    if kind == "raises":
        return _items("Raises", ((str(each.annotation), each.description) for each in value))
    title = {"parameters": "Arguments", "attributes": "Attributes"}[kind]
    return _items(title, ((each.name, each.description) for each in value))


def sections(member: Any) -> list[Any]:
    """The parts of a docstring."""
    return member.docstring.parse("google", returns_named_value=False, warnings=False)


def _describe(member: Any, heading: str) -> Iterator[str]:
    yield from (heading, f"```text\n{_signature(member)}\n```")
    yield from map(_section, sections(member))
    for method in METHODS.get(member.name, ()):
        yield from _describe(member[method], f"#### {member.name}.{method}")


def page() -> str:
    """The text of docs/api.md."""
    parts = [HEADER.rstrip()]
    for module, members in public():
        parts.append(f"## {module}")
        for member in members:
            parts += _describe(member, f"### {member.name}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(page())
