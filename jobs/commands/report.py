"""`report` writes the page of a stored result."""

import time

from tileknn.jobs.commands.export import open_result
from tileknn.jobs.exit_codes import explaining_os_errors
from tileknn.jobs.outputs.files import checked_output
from tileknn.jobs.outputs.report import write_report
from tileknn.jobs.summary import Summary
from tileknn.storage.location import Location


def report(path: str, file: str, *, overwrite: bool) -> Summary:
    started, store = time.perf_counter(), open_result(path)
    output = checked_output(file, "report", [Location.of(path)])
    assert output is not None
    output.check_replaceable(overwrite=overwrite)
    with explaining_os_errors(), output.claim() as claim:
        write_report(store, claim, None)
    summary = Summary(status="ok", command="report", rows=store.manifest.summary["rows"], warnings=[])
    return summary | {"output": str(output.location), "seconds": time.perf_counter() - started}
