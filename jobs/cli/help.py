"""`--help`, written to Typer's plain formatter, so that an example can be copied as it stands."""

from typing import Any

from tileknn.jobs.cli.commands import COMMANDS, JOB_FILE, flags_of, option_sections


def write_command_help(name: str, formatter: Any) -> None:
    """Write what the command does, an example, its arguments, and its options with the common ones first."""
    command = COMMANDS[name]
    formatter.write_usage(
        f"tileknn {name}", " ".join([*(one.usage for one in command.arguments), "[OPTIONS]"])
    )
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text(command.does)
    _write_verbatim("Example", f"tileknn {name} {command.example}", formatter)
    if name == "run":
        _write_verbatim("job.toml", JOB_FILE, formatter)
    if command.arguments:
        with formatter.section("Arguments"):
            formatter.write_dl([(one.name, one.help) for one in command.arguments])
    for title, options in option_sections(name).items():
        with formatter.section(title):
            formatter.write_dl(
                [
                    (f"{', '.join(flags_of(key))} {one.metavar or ''}".strip(), one.help)
                    for key, one in options.items()
                ]
            )
    formatter.write_paragraph()
    formatter.write_text("Defaults stand in parentheses.")


def write_command_list(formatter: Any) -> None:
    with formatter.section("Commands"):
        formatter.write_dl(
            [(name, one.does.partition(". ")[0].rstrip(".") + ".") for name, one in COMMANDS.items()]
        )
    _write_verbatim("Examples", f"tileknn demo\ntileknn predict {COMMANDS['predict'].example}", formatter)
    formatter.write_paragraph()
    formatter.write_text("tileknn COMMAND --help shows an example of a command, and its options.")


def _write_verbatim(title: str, text: str, formatter: Any) -> None:
    with formatter.section(title):
        formatter.write("".join(f"  {line}\n" for line in text.splitlines()))
