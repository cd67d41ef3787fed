"""The coverage that `--coverage 0.9` reaches on the held-out rows of public tables, over several splits."""

import logging

import numpy as np

import tileknn
from benchmarks import timing
from benchmarks.public_tables import TABLES, Table, split

ASKED, K = 0.9, 10


def measure(table: Table, splits: int, cut: int, **more: str) -> tuple[float, float]:
    """The mean coverage, and a set's mean size or the mean width in the target's standard deviations."""
    frame, found = table.load(), []
    frame = frame.sample(min(len(frame), max(400, len(frame) // cut)), random_state=0)
    for seed in range(splits):
        options = table.options(frame) | more
        result = tileknn.predict(*split(frame, seed), k=K, scale="standard", coverage=ASKED, **options)
        own = result.summary["coverage"]
        size = own["mean_size"] if table.role == "label" else own["mean_width"] / frame[table.outcome].std()
        found.append((own["reached"], size))
    reached, size = np.mean(found, axis=0)
    return reached, size


def main() -> None:
    parser = timing.option_parser("coverage", __doc__)
    parser.add_argument("--column-weights", choices=["auto"])
    options = parser.parse_args()
    more = {"column_weights": options.column_weights} if options.column_weights else {}
    logging.getLogger("tileknn").setLevel(logging.ERROR)
    print("| Table | Coverage | Classes in a set, or width in standard deviations |\n| --- | --- | --- |")
    for role, kind in (("label", "classes"), ("target", "targets")):
        reached = []
        for table in (one for one in TABLES if one.role == role):
            share, size = measure(table, options.runs, options.cut, **more)
            reached.append(share)
            print(f"| `{table.name}` | {share:.1%} | {size:.2f} |", flush=True)
        print(f"| Mean for {kind} | **{np.mean(reached):.1%}** | |")


if __name__ == "__main__":
    main()
