"""tileknn where most pairs can be skipped, beside trees and indexes.

Run `python -m benchmarks skipping`. tileknn is timed warm, from store to store, with its cells counted,
and the peers with their building. All use two cores.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import growth, process, timing
from benchmarks.peers import PEERS
from benchmarks.speed import cpu, label, peer_cell, shape, table_lines
from benchmarks.timing import Report
from benchmarks.workloads import SKIPPING, Workload

_DISK_BYTES = 8e9


def _measure(workload: Workload, peers: list[str], cut: int, runs: int) -> Report:
    with process.scratch(_DISK_BYTES / cut) as folder:
        row = timing.measure(workload, peers, cut, folder, runs)
    targets = dict(workload.targets)
    # The fastest of some libraries is not the fastest of all.
    if workload.target and all(peer in peers for peer in workload.peers if timing.is_exact_library(peer)):
        targets[row["fastest"]] = workload.target
    for peer, figures in row["peers"].items():
        figures["target"] = targets.get(peer)
    return row


def run(names: list[str], without: list[str], cut: int, runs: int) -> Report:
    report: Report = {"cpu": cpu(), "cores": timing.CORES, "rows": [], "skipped": {}}
    workloads, skipped = [each for each in SKIPPING if each.name in names], report["skipped"]
    for peer in sorted({peer for workload in workloads for peer in workload.peers} - set(without)):
        if not timing.is_installed(peer):
            skipped[peer] = f"it needs {PEERS[peer].module}, of the `bench` extra"
    for workload in workloads:
        if reason := workload.missing():
            skipped[workload.name] = reason
            continue
        peers = [peer for peer in workload.peers if peer not in (*without, *skipped)]
        report["rows"].append(row := _measure(workload, peers, cut, runs))
        ratios = [f"{figures['ratio']:.2f}× {peer}" for peer, figures in row["peers"].items()]
        print(f"{workload.name}: {row['seconds']:.2f} s", *ratios, sep=", ", file=sys.stderr)
    if "growth" in names:
        with process.scratch(_DISK_BYTES / cut) as folder:
            report["growth"] = growth.measure(cut, folder, runs)
    return report


def _yes(holds: bool) -> str:
    return "yes" if holds else "NO"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def _races(rows: list[Report]) -> list[list[str]]:
    table = [["Work", "Training × queries × features", "tileknn", "Peer", "Its time", "Its answer"]]
    table[0] += ["Ratio", "Target", "Met"]
    for row in rows:
        work = [label(row), shape(row), f"{row['seconds']:.2f}"]
        if not row["peers"]:
            table.append(work + [""] * 6)
        for peer, its in row["peers"].items():
            answer, target = f"recall {its['recall']:.3f}", its["target"]
            verdict = [f"{target:.2g}×", _yes(its["ratio"] >= target)] if target else ["", ""]
            table.append([*work, peer, peer_cell(its), answer, f"**{its['ratio']:.2f}×**", *verdict])
            work = [""] * len(work)
    return table


def _growth(figures: Report) -> list[list[str]]:
    table = [["Self-search with text ids", "Time", "Peak", f"Within {growth.CEILING_GB} GB"]]
    table[0] += ["Growth", "Target", "Met"]
    verdict = [f"**{figures['ratio']:.1f}×**", f"at most {figures['target']}×"]
    verdict.append(_yes(figures["ratio"] <= figures["target"]))
    for size, last in zip(figures["sizes"], ([""] * 3, verdict), strict=True):
        peak = [_megabytes(size["peak"]), _yes(size["peak"] <= growth.CEILING_GB * 1e9)]
        table.append([f"{size['rows']:,} × 3", f"{size['seconds']:.2f}", *peak, *last])
    return table


def _fits(row: Report) -> list[list[str]]:
    cells = [f"{row['shape'][0]:,} rows", f"{row['fit']['seconds']:.2f}", _megabytes(row["fit"]["bytes"])]
    return [["Fitting", "Time", "Model"], cells]


def _searches(report: Report) -> dict[str, Report]:
    sizes = report["growth"]["sizes"] if "growth" in report else []
    return {row["name"]: row for row in report["rows"]} | {f"growth, {one['rows']:,}": one for one in sizes}


def _paths(report: Report) -> list[list[str]]:
    table = [["Name", "Exact", "Kernels", "Pairs skipped", "Cells on disk"]]
    for name, search in _searches(report).items():
        cells = search["cells"]
        saved = [f"{cells['skipped']:.2%}", _megabytes(cells["bytes"])] if cells else ["", ""]
        table.append([name, _yes(search["exact"]), ", ".join(search["kernels"]), *saved])
    return table


def markdown(report: Report) -> str:
    tables = [_races(report["rows"]), *(_fits(row) for row in report["rows"] if "fit" in row)]
    if "growth" in report:
        tables.append(_growth(report["growth"]))
    parts = [f"{report['cpu']}, {report['cores']} cores. Seconds, at k = 10 unless stated."]
    parts += ["\n".join(table_lines(table)) for table in [*tables, _paths(report)] if len(table) > 1]
    parts.append(
        "In brackets: the share of the queries on which a peer was timed, and from which it is scaled.\n"
        "Exact: two queries match the naive oracle bit for bit."
    )
    parts.append("\n".join(f"Skipped {name}: {reason}." for name, reason in report["skipped"].items()))
    return "\n\n".join(parts).rstrip()


def _chooser(known: list[str]) -> Callable[[str], list[str]]:
    """Parses names between commas, or `all`."""

    def parse(text: str) -> list[str]:
        names = known if text == "all" else text.split(",")
        if unknown := [name for name in names if name not in known]:
            choices = ", ".join(known)
            raise argparse.ArgumentTypeError(f"nothing is called {', '.join(unknown)}; choose from {choices}")
        return names

    return parse


def main() -> int:
    names = [*(each.name for each in SKIPPING), "growth"]
    peers = sorted({peer for workload in SKIPPING for peer in workload.peers})
    parser = timing.option_parser("skipping", __doc__)
    parser.add_argument(
        "--only", type=_chooser(names), default=names, metavar="NAME,...", help=f"some of: {', '.join(names)}"
    )
    parser.add_argument(
        "--without",
        type=_chooser(peers),
        default=[],
        metavar="PEER,...",
        help=f"`all`, or some of: {', '.join(peers)}",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures there")
    options = parser.parse_args()
    timing.hold_to_cores()

    report = run(options.only, options.without, options.cut, options.runs)
    print(markdown(report))
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0 if all(search["exact"] for search in _searches(report).values()) else 1


if __name__ == "__main__":
    sys.exit(main())
