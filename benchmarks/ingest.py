"""How long `tileknn import` takes on large sources, and `export` on a long result.

Run `python -m benchmarks.ingest`. All are whole processes, start-up included, and read from the page cache.
The peer only reads the source into memory, Arrow on all cores; tileknn also checks, converts and writes. With
`--workers 1` it reads the source in order, as one pass does. The last time is that of the same command
after a kill at half way.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.process import Measured, measure, scratch, tileknn

FEATURES = 64
PART_ROWS = 250_000
MEMORY = "1GB"
# By kind: the source's name, and how the peer reads it.
SOURCES = {
    "CSV": ("rows.csv", "import sys, pyarrow.csv as csv; csv.read_csv(sys.argv[1])"),
    "CSV files": (
        "texts",
        "import sys, pyarrow.dataset as d; d.dataset(sys.argv[1], format='csv').to_table()",
    ),
    "Parquet": ("parts", "import sys, pyarrow.parquet as parquet; parquet.read_table(sys.argv[1])"),
    ".npy": ("rows.npy", "import sys, numpy; numpy.load(sys.argv[1])"),
}


def make_source(kind: str, path: Path, size: int, rows: int) -> None:
    """One random part of `rows` rows, repeated up to `size` bytes."""
    random = np.random.default_rng(0)
    columns = {f"f{index}": random.standard_normal(rows, np.float32) for index in range(FEATURES)}
    table, part = pa.table({**columns, "y": random.integers(0, 10, rows)}), io.BytesIO()
    if kind == ".npy":
        values = np.column_stack(list(columns.values()))
        np.save(path, np.tile(values, (round(size / values.nbytes), 1)))
        return
    (pyarrow.parquet.write_table if kind == "Parquet" else pyarrow.csv.write_csv)(table, part)
    copies = round(size / part.tell())
    if kind == "CSV":
        header, _, lines = part.getvalue().partition(b"\n")
        with path.open("wb") as file:
            file.writelines([header + b"\n", *[lines] * copies])
        return
    path.mkdir()
    for index in range(copies):
        (path / f"part-{index}.{'parquet' if kind == 'Parquet' else 'csv'}").write_bytes(part.getbuffer())


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def timed(output: Path, *line: object) -> Measured:
    os.sync()  # So that no run pays for what was written before it.
    run = tileknn(*line)
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    return run


def resumed(output: Path, tasks: int, *line: object) -> str:
    """The time of the command, once an earlier run was killed with half of its tasks done."""
    if tasks < 2:
        return "starts again"
    with subprocess.Popen([sys.executable, "-m", "tileknn", *map(str, line), "--quiet"]) as running:
        workspace = output.with_name(f".{output.name}.tileknn")
        while running.poll() is None and len(list(workspace.glob("*/*/sections/*.done"))) < tasks // 2:
            time.sleep(0.01)
        running.kill()
    return f"{timed(output, *line).seconds:.1f} s"


def median(runs: list[Measured]) -> float:
    return statistics.median(run.seconds for run in runs)


def peak(runs: list[Measured]) -> str:
    return f"{max(run.peak for run in runs) / 1e6:,.0f} MB"


def compare_import(kind: str, folder: Path, size: int, rows: int, repeats: int) -> str:
    source, output = folder / SOURCES[kind][0], folder / "rows.zarr"
    make_source(kind, source, size, rows)
    stored = bytes_in(folder)
    line = ["import", source, "-o", output, "--memory", MEMORY, *([] if kind == ".npy" else ["--label", "y"])]
    timed(output, *line)  # Later runs know the source's digest, so none of them pays for it alone.
    peer, in_order, ours = [], [], []
    for _ in range(repeats):
        peer.append(measure(sys.executable, "-c", SOURCES[kind][1], source))
        in_order.append(timed(output, *line, "--workers", 1))
        ours.append(timed(output, *line))
    tasks = max(1, ours[0].summary["blocks"]["total"])
    return (
        f"| {kind} | {stored / 1e9:.2f} GB | {tasks} | {median(peer):.1f} s | {median(in_order):.1f} s "
        f"| {median(ours):.1f} s | {median(ours) / median(peer):.2f}× | {peak(peer)} | {peak(ours)} "
        f"| {resumed(output, tasks, *line)} |"
    )


def compare_export(folder: Path, queries: int, repeats: int) -> str:
    random, k = np.random.default_rng(0), 50
    np.save(folder / "train.npy", random.random((1000, 2)))
    np.save(folder / "query.npy", random.random((queries, 2)))
    result, output = folder / "near.zarr", folder / "near.parquet"
    tileknn("search", folder / "train.npy", folder / "query.npy", "-k", k, "-o", result)
    line = ["export", result, "--memory", MEMORY, "-o"]
    single, parts = [], []
    for _ in range(repeats):
        single.append(timed(output, *line, output))
        parts.append(timed(output, *line, f"{output}/"))
    times = f"{median(single):.1f} s | {median(parts):.1f} s"
    return f"| {queries * k:,} | {times} | {peak(single)} | {peak(parts)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="2 MB and one run, to see that it works")
    parser.add_argument("--only", help="Some of: " + ",".join([*SOURCES, "export"]))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    size, rows, repeats = (2 * 10**6, 1000, 1) if options.tiny else (2 * 10**9, PART_ROWS, options.runs)
    kinds = (
        options.only.split(",")
        if options.only
        else ["Parquet", "export"]
        if options.tiny
        else [*SOURCES, "export"]
    )
    print(
        f"| Source | Size | Tasks | Peer reads | `--workers 1` | `import --memory {MEMORY}` | Ratio to peer "
        "| Peer's peak | Our peak | After a kill |"
    )
    print("| --- " * 10 + "|")
    for kind in filter(SOURCES.__contains__, kinds):
        with scratch(3 * size) as folder:
            print(compare_import(kind, folder, size, rows, repeats), flush=True)
    if "export" in kinds:
        print(
            "\n| Lines exported | One file | Parts | One file's peak | Parts' peak |\n" + "| --- " * 5 + "|"
        )
        with scratch(size) as folder:
            print(compare_export(folder, size // 2000, repeats))


if __name__ == "__main__":
    main()
