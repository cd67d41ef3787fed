"""How long `tileknn import` takes on a large CSV file and a large Parquet folder, beside Arrow alone.

Run `python -m benchmarks.ingest`. Both sides are whole processes, start-up included, and read from the
page cache. Arrow reads all columns into a table on all cores; tileknn also checks, converts and writes.
"""

import argparse
import io
import os
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.process import measure, scratch, tileknn

FEATURES = 64
PART_ROWS = 250_000
MEMORY = "1GB"
ARROW_READS = {
    "CSV": "import sys, pyarrow.csv as csv; csv.read_csv(sys.argv[1])",
    "Parquet": "import sys, pyarrow.parquet as parquet; parquet.read_table(sys.argv[1])",
}


def make_source(kind: str, path: Path, size: int, rows: int) -> None:
    """One random part of `rows` rows, repeated up to `size` bytes."""
    random = np.random.default_rng(0)
    columns = {f"f{index}": random.standard_normal(rows, np.float32) for index in range(FEATURES)}
    table, part = pa.table({**columns, "y": random.integers(0, 10, rows)}), io.BytesIO()
    if kind == "CSV":
        pyarrow.csv.write_csv(table, part)
        header, _, lines = part.getvalue().partition(b"\n")
        with path.open("wb") as file:
            file.writelines([header + b"\n", *[lines] * round(size / len(lines))])
    else:
        pyarrow.parquet.write_table(table, part)
        path.mkdir()
        for index in range(round(size / part.tell())):
            (path / f"part-{index}.parquet").write_bytes(part.getbuffer())


def compare(kind: str, folder: Path, size: int, rows: int, repeats: int) -> str:
    source, output = folder / ("rows.csv" if kind == "CSV" else "parts"), folder / "rows.zarr"
    make_source(kind, source, size, rows)
    stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    arrow, ours = [], []
    for _ in range(repeats):
        os.sync()  # So that no run pays for what was written before it.
        arrow.append(measure(sys.executable, "-c", ARROW_READS[kind], source))
        ours.append(tileknn("import", source, "-o", output, "--label", "y", "--memory", MEMORY))
        shutil.rmtree(output)
    arrow_seconds, our_seconds = (statistics.median(run.seconds for run in runs) for runs in (arrow, ours))
    arrow_peak, our_peak = (max(run.peak for run in runs) / 1e6 for runs in (arrow, ours))
    return (
        f"| {kind} | {stored / 1e9:.2f} GB | {arrow_seconds:.1f} s | {our_seconds:.1f} s "
        f"| {our_seconds / arrow_seconds:.2f}× | {arrow_peak:,.0f} MB | {our_peak:,.0f} MB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="2 MB and one run, to see that it works")
    options = parser.parse_args()
    size, rows, repeats = (2 * 10**6, 1000, 1) if options.tiny else (2 * 10**9, PART_ROWS, 3)
    print(f"| Source | Size | Arrow reads | `import --memory {MEMORY}` | Ratio | Arrow's peak | Our peak |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for kind in ARROW_READS:
        with scratch(3 * size) as folder:
            print(compare(kind, folder, size, rows, repeats), flush=True)


if __name__ == "__main__":
    main()
