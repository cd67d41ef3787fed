"""Declare the commands to Typer, which parses the command line and completes it in the shell.

Typer converts no values. Ours are all texts and flags, which `Settings` parses, and Typer would take a tenth
of a small job's time to load its converters.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from tileknn.jobs.cli.commands import ABOUT, COMMANDS, Argument, flags_of, option_sections
from tileknn.jobs.cli.help import write_command_help, write_command_list
from tileknn.jobs.settings.options import Option, options_of
from tileknn.jobs.settings.parsers import choices_of
from tileknn.pipeline.kernels.metric import METRICS
from tileknn.version import __version__

# Given a command's name, its arguments, its options and those that are given twice, it returns an exit code.
RunCommand = Callable[[str, list[Any], dict[str, Any], list[str]], int]


class _Group(TyperGroup):
    """The program, with its own flags."""

    def get_params(self, ctx: Any) -> Any:
        for flag in (flags := super().get_params(ctx)):
            flag.default = False  # None would be converted.
        return flags

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        write_command_list(formatter)


class _Command(TyperCommand):
    """A command that takes its values as parsed, and notes the options that are given twice."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        write_command_help(str(self.name), formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parsed, extra, given = self.make_parser(ctx).parse_args(list(args))
        # Left alone, the last would win.
        ctx.meta["repeated"] = [one.opts[0] for one in given if given.count(one) > 1 and not one.multiple]
        values = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in parsed.items()
            if isinstance(value, str | bool | list | tuple) and value != ()
        }
        defaults = {one.name: one.default for one in self.params}
        is_lacking = any(one.required and one.name not in values for one in self.params)
        is_for_typer = extra or is_lacking or values.keys() - defaults.keys()  # A complaint, or `--help`.
        if is_for_typer and not ctx.resilient_parsing:  # A line that is being completed is never whole.
            return super().parse_args(ctx, args)
        ctx.params = defaults | values
        return []


def make_app(run: RunCommand) -> typer.Typer:
    app = typer.Typer(
        cls=_Group,
        help=ABOUT,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_program_options)
    for name, command in COMMANDS.items():
        app.command(name, cls=_Command, help=command.does)(_function_for(name, run))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tileknn {__version__}")
        raise typer.Exit


def _program_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _function_for(name: str, run: RunCommand) -> Callable[..., None]:
    """Make the function from whose signature Typer learns a command's arguments and options."""
    arguments = {f"argument_{number}": one for number, one in enumerate(COMMANDS[name].arguments)}

    def function(context: typer.Context, **values: Any) -> None:
        raise typer.Exit(run(name, list(map(values.pop, arguments)), values, context.meta["repeated"]))

    parameters = [_keyword("context", typer.Context, None)]
    parameters += [_argument(key, argument) for key, argument in arguments.items()]
    for section in option_sections(name).values():
        parameters += [_option(name, key, option) for key, option in section.items()]
    function.__annotations__ = {}
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _argument(key: str, argument: Argument) -> inspect.Parameter:
    kind: Any = list[str] if argument.takes_many else str | None
    default = None if argument.is_optional else inspect.Parameter.empty
    return _keyword(key, Annotated[kind, typer.Argument(metavar=argument.name)], default)


def _option(command: str, key: str, option: Option) -> inspect.Parameter:
    """Declare an option. One of the option table is None if it is absent, which leaves it to its default."""
    declared = typer.Option(*flags_of(key), help=option.help, autocompletion=_completer(key, option))
    if key == "accept":
        return _keyword(key, Annotated[list[str], declared], ())
    if option.metavar is not None:
        return _keyword(key, Annotated[str | None, declared], None)
    is_setting = key in options_of(command) and key != "quiet"  # Unlike Python, a command shows its progress.
    return _keyword(key, Annotated[bool | None, declared], None if is_setting else False)


def _completer(key: str, option: Option) -> Callable[[str], list[str]] | None:
    """Offer an option's words, also after a comma. Where nothing is offered, the shell offers files."""
    words = tuple(METRICS) if key == "metric" else choices_of(option.parse)
    if not words:
        return None

    def complete(incomplete: str) -> list[str]:
        as_in_help = (word if word in option.help else word.replace("_", "-") for word in words)
        return [incomplete[: incomplete.rfind(",") + 1] + word for word in as_in_help]

    return complete
