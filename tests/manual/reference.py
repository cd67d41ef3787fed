"""The reference of the commands and of the Python API, made from the option table and the docstrings."""

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from itertools import chain, pairwise

import tileknn
from tests.manual.examples import ROOT
from tileknn.jobs.cli.commands import COMMANDS, JOB_FILE, flags_of, option_sections
from tileknn.jobs.settings.options import OPTIONS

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


def _typed(name, option):
    """An option as it is typed. Bars between its values would end a table's cell."""
    flags = ", ".join(flag for flag in flags_of(name) if flag not in ("--k", "--p")).replace("/", ", ")
    first, *others = (option.metavar or "").split("|")
    return " or ".join(f"`{one}`" for one in (f"{flags} {first}".strip(), *others))


def _command(name, command):
    usage = " ".join(["tileknn", name, *(one.usage for one in command.arguments), "[OPTIONS]"])
    common, *others = (
        [f"`{flags_of(key)[0]}`" for key in section] for section in option_sections(name).values()
    )
    return (
        f"### {name}",
        _help(command.does),
        _code("sh", f"{usage}\ntileknn {name} {command.example}"),
        name == "run" and _code("toml", f"# job.toml\n{JOB_FILE.strip()}"),
        "\n".join(f"- `{one.name}`: {_help(one.help)}" for one in command.arguments),
        f"Common options: {', '.join(common)}.",
        f"Further options: {', '.join(chain(*others))}.",
    )


def _option_tables():
    """A table for each section of `--help`. An option has a row for each meaning that commands give it."""
    meanings, titles = defaultdict(lambda: defaultdict(list)), {}
    for command in COMMANDS:
        for position, (title, section) in enumerate(option_sections(command).items()):
            for name, option in section.items():
                meanings[name][_typed(name, option), _help(option.help)].append(command)
                # The first section has a command's common options, from all groups.
                titles[name] = title if position else titles.get(name, option.group)
    tables = defaultdict(list)
    for name in filter(meanings.__contains__, {**OPTIONS, **meanings}):
        by_use = sorted(meanings[name].items(), key=lambda one: -len(one[1]))
        tables[titles[name]] += [(*meaning, ", ".join(commands)) for meaning, commands in by_use]
    for title, rows in tables.items():
        yield f"### {title}"
        yield _table(("Option", "Meaning", "Commands"), rows)


def commands_page():
    return _page(
        "# Commands",
        "Each command is shown with its form and an example, as `tileknn COMMAND --help` prints them.\n"
        "Rows are [tables](tables.md), [arrays](arrays.md), datasets or models, given by path, glob or\n"
        "[URL](storage.md). The suffix of `-o` picks the format of the [output](outputs.md).",
        "`tileknn --install-completion` sets up completion of commands and options in your shell.",
        "## Usage",
        *(paragraph for name, command in COMMANDS.items() for paragraph in _command(name, command)),
        "## Options",
        "Defaults are in parentheses. [How options combine](options.md) says where else they can come from.",
        *_option_tables(),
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


def _attributes(kind):
    """A list of the attributes that have a docstring below their annotation."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return "\n".join(
        f"- `{one.target.id}`: {' '.join(text.value.value.split())}"
        for one, text in pairwise(body)
        if isinstance(one, ast.AnnAssign) and isinstance(text, ast.Expr)
    )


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
        "### Methods",
        _members(tileknn.Result),
        "### Attributes",
        _attributes(tileknn.Result),
        "## Estimators",
        *(paragraph for name, one in estimators.items() for paragraph in _estimator(name, one)),
        "## Errors",
        "\n".join(f"- `{name}`: {_docstring(one)}" for name, one in errors.items()),
    )


GENERATED = {
    ROOT / "docs/reference/commands.md": commands_page,
    ROOT / "docs/reference/python.md": python_page,
}
