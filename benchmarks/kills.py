"""Kill a client or a worker at a random moment, finish the job, and compare every byte of the result."""

import argparse
import random
import shutil
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tileknn
from benchmarks.process import scratch
from tests.commands import contents, process, start, wait_for
from tests.end_to_end.servers import scheduler, worker

VICTIMS = ("client on threads", "client on a cluster", "worker")


def trials(folder: Path, kills: int, seed: int) -> Counter[tuple[str, bool]]:
    """How often each victim's death left the same bytes, and how often not."""
    rng, moments = np.random.default_rng(seed), random.Random(seed)
    for name, rows in (("train", 200_000), ("query", 2048)):
        tileknn.import_data(
            rng.integers(0, 8, (rows, 64), np.uint8),
            label=rng.integers(0, 5, rows),
            output=folder / f"{name}.zarr",
        )
    job, output, workspace = (
        "predict train.zarr query.zarr -o out.zarr --quiet",
        folder / "out.zarr",
        folder / ".out.zarr.tileknn",
    )
    process(job, cwd=folder)
    expected, outcomes = contents(output), Counter[tuple[str, bool]]()
    (elsewhere := folder / "cluster").mkdir()
    with ExitStack() as stack:
        address = stack.enter_context(scheduler(elsewhere))
        workers = [stack.enter_context(worker(address, elsewhere)) for _ in range(2)]
        plans = [
            "--block-rows 128 --span-rows 2000",
            *[f"--block-rows 256 --span-rows 10000 --cluster {address}"] * 2,
        ]
        durations = dict.fromkeys(VICTIMS, 2.0)
        while outcomes.total() < kills:
            victim, plan = VICTIMS[outcomes.total() % 3], plans[outcomes.total() % 3]
            shutil.rmtree(output)
            with start(f"{job} {plan}", cwd=folder) as client:
                wait_for(workspace.exists)
                began, delay = time.monotonic(), moments.random() * durations[victim]
                wait_for(lambda end=began + delay: time.monotonic() > end or client.poll() is not None)
                if client.poll() is not None:  # Too late. It does not count, and the next try aims earlier.
                    durations[victim] = time.monotonic() - began
                    continue
                (workers.pop(0) if victim == "worker" else client).kill()
                errors = client.communicate()[1]
            if victim == "worker":
                assert client.returncode == 0, errors
                workers.append(stack.enter_context(worker(address, elsewhere)))
            else:
                assert not output.exists() or contents(output) == expected
                process(
                    f"{job} --workers {moments.randint(1, 3)} --memory {moments.choice(['600MB', '4GB'])}",
                    cwd=folder,
                )
            durations[victim] *= 1.2  # So that the last moments of a run are hit too.
            outcomes[victim, contents(output) == expected] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="3 kills instead of 50")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with scratch(1e8) as folder:
        outcomes = trials(folder, 3 if options.tiny else 50, options.seed)
    print("| Killed | Kills | Identical results |\n| --- | --- | --- |")
    for victim in VICTIMS:
        print(f"| {victim} | {outcomes[victim, True] + outcomes[victim, False]} | {outcomes[victim, True]} |")
    if not all(same for _, same in outcomes):
        raise SystemExit("Some results differ.")


if __name__ == "__main__":
    main()
