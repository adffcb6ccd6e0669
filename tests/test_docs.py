"""The docs' examples run, their links lead somewhere, and the reference is whole."""

import ast
import doctest
import importlib
import importlib.util
import pathlib
import re
import runpy
import types

import jax
import jax.numpy as jnp
import pytest

from paxclip import optimizers

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
HAS_PAX = importlib.util.find_spec("paxml") is not None


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_examples_run(page):
    if "praxis" in code(page) and not HAS_PAX:
        pytest.skip("The Pax environment runs this.")
    if "nnx" in code(page) and HAS_PAX:
        pytest.skip("The core environment runs this.")
    if "choose_num_sub_batches" in code(page) and jax.__version__ == "0.4.26":
        pytest.skip("This JAX reports no memory on a CPU.")
    exec(compile(code(page), page.name, "exec"), {"__name__": page.stem})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_docstring_examples():
    public = [getattr(optimizers, name) for name in optimizers.__all__]
    results = [
        doctest.testmod(module, extraglobs={"jax": jax, "jnp": jnp})
        for module in map(importlib.import_module, {x.__module__ for x in public})
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10


@pytest.fixture(scope="module")
def reference():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_api.py")))


def test_the_reference_is_current(reference):
    assert (ROOT / "docs" / "api.md").read_text() == reference.page(), "Run `make api`."


def test_every_function_describes_its_arguments_and_its_result(reference):
    functions = [each for _, members in reference.public() for each in members if each.is_function]
    assert len(functions) > 20
    for function in functions:
        sections = {each.kind.value: each.value for each in reference.sections(function)}
        described = [each.name for each in sections.get("parameters", ())]
        assert described == [name for name, _ in reference.fields(function) if name != "*"]
        assert ("returns" in sections) == (str(function.returns) != "None"), function.name


def test_the_map_names_files_and_functions_that_exist():
    text = (ROOT / "docs" / "contributing.md").read_text()
    paths = re.findall(r"`((?:optimizers|learners|configs|tests)/[\w/.]*)`", text)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
    steps = re.findall(r"^\| \d+ \| `(\w+)\.(\w+)` \| `(.*?)`", text, re.MULTILINE)
    assert len(steps) > 10
    for owner, method, path in steps:
        classes = ast.parse((ROOT / path).read_text()).body
        (found,) = [each for each in classes if getattr(each, "name", None) == owner]
        assert method in [getattr(each, "name", None) for each in found.body], (owner, method)
