"""What keeps the code easy to find one's way in, and the Python functions true to the options."""

import ast
import inspect
import pydoc
import tomllib
import typing
from collections import Counter
from pathlib import Path

import pytest

import tileknn
from tileknn.jobs.settings.options import options_of

ROOT = Path(__file__).parents[1]
SOURCES = [file for layer in ("jobs", "pipeline", "storage") for file in ROOT.glob(f"{layer}/**/*.py")]
FUNCTIONS = {
    "import": tileknn.import_data,
    "search": tileknn.search,
    "predict": tileknn.predict,
    "fit": tileknn.fit,
    "cv": tileknn.cross_validate,
}


def public_classes():
    modules = (ast.parse(file.read_text("utf-8")) for file in SOURCES)
    return [
        node
        for module in modules
        for node in module.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]


def test_every_package_is_in_the_wheel():
    """setuptools cannot discover packages that it installs under another name."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {file.parent.relative_to(ROOT) for file in SOURCES}
    assert set(listed) == {"tileknn", *(".".join(["tileknn", *folder.parts]) for folder in folders)}


def test_every_module_and_public_class_says_what_it_is():
    assert [file for file in SOURCES if not ast.get_docstring(ast.parse(file.read_text("utf-8")))] == []
    assert [node.name for node in public_classes() if not ast.get_docstring(node)] == []


def test_no_two_public_classes_share_a_name():
    assert [
        name for name, count in Counter(node.name for node in public_classes()).items() if count > 1
    ] == []


@pytest.mark.parametrize(("command", "function"), FUNCTIONS.items())
def test_help_and_editors_show_every_option(command, function):
    options = options_of(command)
    (keywords,) = typing.get_args(function.__annotations__["options"])
    assert keywords.__optional_keys__ == options.keys()
    parameters = inspect.signature(function).parameters.values()
    assert [one.name for one in parameters if one.kind is one.KEYWORD_ONLY] == [
        *["compute"] * (command in ("search", "predict")),
        *options,
    ]
    shown = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert "**options" not in shown and "peak resident memory" in shown
