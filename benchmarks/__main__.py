"""Run the benchmarks, one after another: `python -m benchmarks [NAME] [its options]`."""

import subprocess
import sys

from benchmarks.timing import ROOT, environment

NAMES = (
    "speed",
    "models",
    "skipping",
    "questions",
    "living",
    "outliers",
    "maps",
    "lazy",
    "coverage",
    "sweep",
    "sparse",
    "choosing",
    "quality",
    "scale",
    "ceiling",
    "ingest",
    "tables",
    "kills",
    "cluster",
    "stores",
    "drift",
    "nightly",
    "reports",
)

if __name__ == "__main__":
    names = [name for name in sys.argv[1:2] if name in NAMES]
    for name in names or NAMES:
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1 + len(names) :]]
        if code := subprocess.call(command, cwd=ROOT, env=environment()):
            sys.exit(code)
