"""Random histories of a dataset with kills and rival writers, and how soon a large input is known again.

Run `python -m benchmarks.stores`. The histories are those of `tests/end_to_end/store_model.py`, and the
first that loses or mixes rows ends the run. It needs the `dev` extra.
"""

import argparse
import logging
import os
import statistics
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np

import tests.conftest  # noqa: F401  It keeps every S3 client on loopback, with dummy keys.
import tileknn
from benchmarks import process
from tests.end_to_end.deaths import plain_file_system, small_chunks, warm_s3_clients
from tests.end_to_end.servers import s3_server
from tests.end_to_end.store_model import Sequence
from tileknn.storage.location import Location

STEPS = 6
WIDTH = 1000
# Each kind of place, and its share of the sequences. A step on S3 takes over ten times as long.
PLACES = {
    "disk": ("A disk", 0.485),
    "plain": ("A disk without `flock`, hard links or an exchange", 0.485),
    "s3": ("S3 on loopback", 0.03),
}
EVENTS = (
    "imports",
    "appends",
    "upserts",
    "deletions",
    "kills",
    "refused rivals",
    "takeovers",
    "plain reads",
    "dry runs",
)


def histories(kind: str, seeds: range, folder: Path) -> Counter[str]:
    seen: Counter[str] = Counter()
    setting = {"disk": nullcontext(), "plain": plain_file_system(), "s3": s3_server(folder)}[kind]
    with small_chunks(), warm_s3_clients(), setting:
        for seed in seeds:
            place = Location.of("s3://tests" if kind == "s3" else folder) / str(seed)
            place.make_folder()
            try:
                seen += Sequence(seed, place.url, kind).run(STEPS)
            except BaseException as error:
                error.add_note(f"In sequence {seed} on {kind}.")
                raise
    return seen


def known_again(files: int, size: int, folder: Path) -> str:
    """A search for one row, repeated: with an output so small, all of the time goes to the input."""
    (folder / "rows").mkdir()
    for number in range(files):
        shape = (size // files // WIDTH, WIDTH)
        rows = np.lib.format.open_memmap(folder / "rows" / f"{number}.npy", "w+", np.uint8, shape)
        rows[:, 0] = number % 256
        del rows
    np.save(folder / "query.npy", np.zeros((1, WIDTH), np.uint8))
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    train, query, output = folder / "rows", folder / "query.npy", folder / "near.zarr"
    whole = [process.tileknn("search", train, query, "-o", output).seconds for _ in range(4)]
    seconds = []
    for _ in range(4):  # The first also imports modules.
        started = time.perf_counter()
        assert tileknn.search(train, query, output=output).summary["already_done"]
        seconds.append(time.perf_counter() - started)
    return (
        f"| {size / 1e9:g} GB in {files:,} | {whole[0]:.1f} s | {statistics.median(seconds[1:]):.2f} s "
        f"| {statistics.median(whole[1:]):.2f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="2 sequences and 2 MB, to see that it works")
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--only", choices=["histories", "inputs"])
    options = parser.parse_args()
    sequences, size, many = (2, 2 * 10**6, []) if options.tiny else (options.sequences, 10**10, [1000])
    logging.getLogger("tileknn").setLevel(logging.ERROR)
    if options.only != "inputs":
        print(f"| Place | Sequences | {' | '.join(map(str.capitalize, EVENTS))} | Time |")
        print("| --- " * (3 + len(EVENTS)) + "|")
        for kind, (title, share) in PLACES.items():
            if seeds := range(round(sequences * share)):
                with process.scratch(10**9) as folder:
                    started, seen = time.perf_counter(), histories(kind, seeds, folder)
                counts = " | ".join(f"{seen[event]:,}" for event in EVENTS)
                print(
                    f"| {title} | {len(seeds)} | {counts} | {time.perf_counter() - started:.0f} s |",
                    flush=True,
                )
        print(
            "\nAfter every step the dataset was a version that was written, with every acknowledged append.\n"
        )
    if options.only != "histories":
        print(
            "| Input, and its files | First search | Known again | With start-up |\n| --- | --- | --- | --- |"
        )
        for files in (1, *many):
            with process.scratch(2.2 * size) as folder:
                print(known_again(files, size, folder), flush=True)


if __name__ == "__main__":
    main()
