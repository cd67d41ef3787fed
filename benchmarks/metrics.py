"""tileknn under the metrics that are no norms, each beside the library that is known for it.

Run `python -m benchmarks metrics`. tileknn is timed warm, from store to store, and the peers with their
building. All use two cores.
"""

import json
import sys
from pathlib import Path

from benchmarks import process, timing
from benchmarks.peers import PEERS
from benchmarks.speed import cpu, peer_cell, shape, table_lines
from benchmarks.timing import Report
from benchmarks.workloads import OTHER_METRICS

_DISK_BYTES = 2e9


def run(names: list[str], cut: int, runs: int) -> Report:
    report: Report = {"cpu": cpu(), "cores": timing.CORES, "rows": [], "skipped": {}}
    for workload in (each for each in OTHER_METRICS if each.name in names):
        (peer,) = workload.peers
        if not timing.is_installed(peer):
            report["skipped"][workload.name] = f"it needs {PEERS[peer].module}, of the `bench` extra"
            continue
        with process.scratch(_DISK_BYTES / cut) as folder:
            report["rows"].append(row := timing.measure(workload, [peer], cut, folder, runs))
        print(f"{workload.name}: {row['seconds']:.2f} s, {row['ratio']:.2f}× {peer}", file=sys.stderr)
    return report


def markdown(report: Report) -> str:
    table = [["Metric", "Work", "Training × queries × columns", "tileknn", "Peer", "Its time", "Its recall"]]
    table[0] += ["Ratio", "Target", "Met", "Exact", "Kernels"]
    for row in report["rows"]:
        peer, target = row["fastest"], row["target"]
        times = [f"{row['seconds']:.2f}", peer, peer_cell(row["peers"][peer]), f"{row['agreement']:.3f}"]
        verdict = [f"{target:g}×", "yes" if row["ratio"] >= target else "NO"] if target else ["", ""]
        checks = ["yes" if row["exact"] else "NO", ", ".join(row["kernels"])]
        table.append(
            [row["metric"], row["title"], shape(row), *times, f"**{row['ratio']:.2f}×**", *verdict, *checks]
        )
    parts = [
        f"{report['cpu']}, {report['cores']} cores. Seconds, at k = 10.",
        "\n".join(table_lines(table)),
        "In brackets: the share of the queries on which a peer was timed, and from which it is scaled.\n"
        "A peer that breaks ties in another way has a recall below 1.\n"
        "Exact: two queries match the naive oracle bit for bit.",
        "\n".join(f"Skipped {name}: {reason}." for name, reason in report["skipped"].items()),
    ]
    return "\n\n".join(parts).rstrip()


def main() -> int:
    names = [each.name for each in OTHER_METRICS]
    parser = timing.option_parser("metrics", __doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="some of the rows")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures there")
    options = parser.parse_args()
    timing.hold_to_cores()

    report = run(options.only, options.cut, options.runs)
    print(markdown(report))
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0 if all(row["exact"] for row in report["rows"]) else 1


if __name__ == "__main__":
    sys.exit(main())
