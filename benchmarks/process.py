"""Time a command in a process of its own, with the peak resident memory that the kernel reports."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

# A child's reported peak starts from its parent's size, so a bare interpreter stands in between.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"\\n{time.perf_counter() - started} {peak}")
sys.exit(code)
"""


class Measured(NamedTuple):
    seconds: float
    peak: int
    output: str

    @property
    def summary(self) -> Any:
        return json.loads(self.output)


def measure(*command: object, **options: Any) -> Measured:
    words = list(map(str, command))
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *words], capture_output=True, text=True, **options
    )
    if done.returncode:
        raise RuntimeError(f"Exit code {done.returncode} from {' '.join(words)}:\n{done.stderr}")
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    return Measured(float(figures.split()[0]), int(figures.split()[1]), output)


def tileknn(*arguments: object, **options: Any) -> Measured:
    return measure(sys.executable, "-m", "tileknn", *arguments, "--json", "--quiet", **options)


@contextmanager
def scratch(needed_bytes: float) -> Iterator[Path]:
    """A folder under TMPDIR, removed afterwards."""
    free = shutil.disk_usage(tempfile.gettempdir()).free
    if free < needed_bytes:
        sys.exit(
            f"{tempfile.gettempdir()} has {free / 1e9:.1f} GB free, and {needed_bytes / 1e9:.1f} GB are "
            "needed."
        )
    with tempfile.TemporaryDirectory(prefix="tileknn-benchmark-") as folder:
        yield Path(folder)
