"""Typer's commands, without its conversion of values.

Ours are all texts and flags, and Typer would take a tenth of a small job's time to load its converters.
"""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class FlagGroup(TyperGroup):
    """A group whose `--help` is False if absent, since None would be converted."""

    def get_help_option(self, ctx: Any) -> Any:
        if (option := super().get_help_option(ctx)) is not None:
            option.default = False
        return option


class TextCommand(TyperCommand):
    """A command that takes its values as parsed, and notes the options that are given twice."""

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
        if extra or is_lacking or values.keys() - defaults.keys():  # For Typer's help and its complaints.
            return super().parse_args(ctx, args)
        ctx.params = defaults | values
        return []
