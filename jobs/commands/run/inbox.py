"""An inbox: each file that the query matches is a job of its own, and none stops another."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tileknn.errors import InputError, TileknnError
from tileknn.jobs.commands.run.checked import read_marks, write_marks
from tileknn.jobs.commands.run.delivery import Delivery, filled_in
from tileknn.jobs.exit_codes import explaining_os_errors, failure, log_warnings
from tileknn.jobs.inputs.rules import Usage, check_given
from tileknn.jobs.settings.job_file import JobFile
from tileknn.jobs.settings.options import SIDE_FILES, Settings
from tileknn.jobs.summary import Summary
from tileknn.jobs.text import warn
from tileknn.marks import as_typed
from tileknn.storage.location import Location, redact
from tileknn.storage.prefetch import map_ahead
from tileknn.storage.readers.files.paths import SeparateFile, separate_files
from tileknn.storage.workspace.output import Output

_REQUESTS_AT_ONCE = 8


def run_inbox(
    job: JobFile, marks: Path, *, accept: Sequence[str], typed_in: Path, rescore: bool
) -> Iterator[Summary]:
    """Settle each file and yield its summary. Names in `accept` were typed in the folder `typed_in`."""
    patterns = list(map(Location.of, job.query if isinstance(job.query, list) else [job.query]))
    for key in job.options.keys() & {"output", *SIDE_FILES}:
        Output.at(Location.of(job.options[key]), is_store=False).keep_out_of(patterns)
    files = list(dict.fromkeys(found for pattern in patterns for found in separate_files(pattern)))
    accepted = {_named(name, typed_in, files) for name in accept}
    output_of = {found: Location.of(filled_in(job.options["output"], found.file)).folded for found in files}
    outputs = Counter(output_of.values())
    settings = Settings.parse(job.command, job.options)
    check_given(Usage(job.command, settings, has_query=True))

    def look_at(found: SeparateFile) -> tuple[Delivery, str | None]:
        delivery = Delivery(job, settings, found)
        try:
            return delivery, delivery.first_mark()
        except (TileknnError, OSError):  # Settling the file meets that again, and tells of it.
            return delivery, None

    is_local = all(one.is_local for one in (*patterns, Location.of(job.options["output"])))
    looked_at = map(look_at, files) if is_local else map_ahead(look_at, files, _REQUESTS_AT_ONCE)
    earlier, present, saw_all = read_marks(marks), set[str](), False
    try:
        for found, (delivery, mark) in zip(files, looked_at, strict=True):
            if mark in earlier and not rescore and found not in accepted:
                summary = delivery.passed_over()
            else:
                is_shared = outputs[output_of[found]] > 1
                summary, mark = _settle(
                    delivery, accept=found in accepted, rescore=rescore, shares_output=is_shared
                )
            if mark is not None:
                present.add(mark)
            log_warnings(summary := Summary(input=str(found.path)) | summary)
            yield summary
        saw_all = True
    finally:
        if not saw_all:  # Only a run that saw all files may forget those that it did not meet.
            present |= earlier
        if present != earlier and not settings.dry_run:
            write_marks(marks, present)


def _settle(delivery: Delivery, **how: bool) -> tuple[Summary, str | None]:
    """Settle a file. Returns its summary, and its mark if it is done."""
    try:
        with explaining_os_errors():
            summary = delivery.settle(**how)
            return summary, delivery.mark() if summary["status"] == "ok" else None
    except TileknnError as error:
        warn(f"{delivery.query} failed: {error}")
        return failure(error), None


def _named(name: str, typed_in: Path, files: list[SeparateFile]) -> SeparateFile:
    """Find the file that `--accept` means: by path from the terminal's or the job's folder, or by name."""
    is_url = "://" in name
    for place in [Location.of(name)] if is_url else [Location.of(typed_in / name), Location.of(name)]:
        for found in files:
            if any(place.contains(one) and one.contains(place) for one in found):
                return found
    same = [found for found in files if str(found.file).endswith(f"/{name}")]
    if len(same) == 1:
        return same[0]
    fault = f"may be {same[0].file} or {same[1].file}" if same else "is not in the inbox"
    raise InputError(
        f"`--accept {as_typed(redact(name))}` {fault}. Give the path of the input whose output is held."
    )
