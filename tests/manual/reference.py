"""The reference of the commands and of the Python API, made from the option table and the docstrings."""

import inspect
import re
import textwrap
from collections import defaultdict

import typer

import tileknn
from tests.manual.examples import ROOT
from tileknn.jobs.cli.app import app

_NOTICE = "<!-- `python -m tests.manual` generates this page from the source. Do not edit it. -->"
_FLAG = re.compile(r"(?<![\w`-])(--[a-z][a-z-]*[a-z]|-[kop])\b(?!`)")


def _page(*paragraphs):
    return "\n\n".join(filter(None, (_NOTICE, *paragraphs))) + "\n"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _code(language, text):
    return f"<!-- not run: generated -->\n```{language}\n{text}\n```"


def _help(text):
    """Turn the plain text of `--help` into Markdown."""
    return _FLAG.sub(r"`\1`", inspect.cleandoc(text or "")).replace("*", r"\*")


def _flags(option):
    """An option as it is typed. Bars between its values would end a table's cell."""
    names = ", ".join(name for name in option.opts + option.secondary_opts if name not in ("--k", "--p"))
    first, *others = option.metavar.strip().split("|") if option.metavar else [""]
    return " or ".join(f"`{one}`" for one in (f"{names} {first}".strip(), *others))


def _of_kind(command, kind):
    return [one for one in command.params if one.param_type_name == kind]


def _command(name, command):
    arguments = _of_kind(command, "argument")
    usage = [
        (one.metavar if one.required else f"[{one.metavar}]") + "..." * (one.nargs < 0) for one in arguments
    ]
    options = (f"`{option.opts[0]}`" for option in _of_kind(command, "option"))
    return (
        f"### {name}",
        _code("sh", " ".join(["tileknn", name, *usage, "[OPTIONS]"])),
        _help(command.help),
        "\n".join(f"- `{one.metavar}`: {_help(one.help)}" for one in arguments),
        f"Options: {', '.join(options)}.",
    )


def _option_tables(commands):
    """One table for each panel of `--help`. An option has a row for each meaning that commands give it."""
    panels, panel_of = defaultdict(lambda: defaultdict(lambda: defaultdict(list))), {}
    for name, command in sorted(commands.items(), key=lambda one: -len(one[1].params)):
        for option in _of_kind(command, "option"):
            panel = panel_of.setdefault(option.opts[0], option.rich_help_panel or "Other options")
            panels[panel][option.opts[0]][_flags(option), _help(option.help)].append(name)
    for panel, options in panels.items():
        rows = (
            (flags, text, ", ".join(name for name in commands if name in names))
            for meanings in options.values()
            for (flags, text), names in meanings.items()
        )
        yield f"### {panel}"
        yield _table(("Option", "Meaning", "Commands"), rows)


def commands_page():
    commands = typer.main.get_command(app).commands
    return _page(
        "# Commands",
        "`tileknn COMMAND --help` prints the same facts. TRAIN and QUERY are [tables](tables.md),\n"
        "[arrays](arrays.md), datasets or models, given by path, glob or [URL](storage.md). The suffix of\n"
        "`-o` picks the format of the [output](outputs.md).",
        "## Usage",
        *(paragraph for name, command in commands.items() for paragraph in _command(name, command)),
        "## Options",
        "Defaults are in parentheses. [How options combine](options.md) says where else they can come from.",
        *_option_tables(commands),
    )


def _docstring(thing):
    """A docstring as Markdown, without the list of keywords that `help` adds to a job's."""
    text = (inspect.getdoc(thing) or "").split("\n\nKeywords, with their defaults")[0]
    return "\n\n".join(_code("pycon", one) if one.startswith(">>>") else one for one in text.split("\n\n"))


def _signature(name, parameters):
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _function(name, function):
    parameters = inspect.signature(function).parameters.values()
    keywords = [f"`{one.name}`" for one in parameters if one.kind is one.KEYWORD_ONLY]
    sources = [one for one in parameters if one.kind is not one.KEYWORD_ONLY]
    options = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)
    return (
        f"### {name}",
        _code("python", _signature(f"tileknn.{name}", [*sources, options])),
        _docstring(function),
        f"[Options](commands.md#options): {', '.join(keywords)}.",
    )


def _members(kind):
    """A list of the public methods and properties that tileknn, and not a library, has documented."""
    lines = []
    for name, member in inspect.getmembers_static(kind):
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isfunction(function) and function.__module__.startswith("tileknn")
        if is_ours and not name.startswith("_"):
            parameters = inspect.signature(function).parameters.values()
            call = name if isinstance(member, property) else _signature(name, parameters)
            text = " ".join((function.__doc__ or "").split(">>>")[0].split())
            lines.append(f"- `{call}`: {text}" if text else f"- `{call}`")
    return "\n".join(lines)


def _estimator(name, kind):
    call = _signature(f"tileknn.{name}", inspect.signature(kind).parameters.values())
    lines = textwrap.fill(call, 88, subsequent_indent="    ")
    return f"### {name}", _code("python", lines), _docstring(kind), "Methods:", _members(kind)


def python_page():
    public = {name: getattr(tileknn, name) for name in tileknn.__all__}
    functions = {name: one for name, one in public.items() if inspect.isfunction(one)}
    estimators = {name: one for name, one in public.items() if hasattr(one, "get_params")}
    errors = {name: one for name, one in public.items() if name.endswith("Error")}
    assert {*functions, *estimators, *errors, "Result"} == {*public}, "A public name has no section."
    return _page(
        "# Python API",
        "[Jobs and results in Python](results.md) and [scikit-learn estimators](estimators.md) explain how\n"
        "these are used.",
        "## Jobs",
        *(paragraph for name, one in functions.items() for paragraph in _function(name, one)),
        "## Result",
        _docstring(tileknn.Result),
        _members(tileknn.Result),
        "## Estimators",
        *(paragraph for name, one in estimators.items() for paragraph in _estimator(name, one)),
        "## Errors",
        "\n".join(f"- `{name}`: {_docstring(one)}" for name, one in errors.items()),
    )


GENERATED = {
    ROOT / "docs/reference/commands.md": commands_page,
    ROOT / "docs/reference/python.md": python_page,
}
