"""A kill or a freeze at each change that a job makes to storage, and random histories of a dataset."""

import random
import signal
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from tests.commands import cli, write_blobs
from tests.end_to_end.deaths import KILLED, Child, after_a_lease, small_chunks
from tests.end_to_end.store_model import Delete, Sequence, Write, check_tidy, files_under, stored_rows
from tests.scenes import saved as saved_scene
from tests.scenes import scene
from tileknn.storage.location import Location
from tileknn.storage.store.group import open_store
from tileknn.storage.store.metadata import read_manifest

IMPORT, SEARCH = "import old.csv --label kind -o {}/a.zarr", "search old.csv --label kind -o {}/a.zarr"
NAMED = "import old.csv --label kind --id price -o {}/a.zarr"
FIT = "fit old.csv --label kind --scale standard -o {}/a.zarr"
PREDICT = "predict old.csv new.csv --label kind -o {0}/a.csv --report {0}/a.html"
MAP = "predict old.csv scene.nc --label kind --features a,b --feature-dim band -o {}/a.zarr"
# By name: what is there before, and the job.
JOBS = {
    "import": (None, IMPORT),
    "append": (IMPORT, "import new.csv --append -o {}/a.zarr"),
    "upsert": (NAMED, "import mended.csv --upsert -o {}/a.zarr"),
    "delete": (NAMED, "delete {}/a.zarr mended.csv"),
    "overwrite": (IMPORT, "import new.csv --drop kind --overwrite -o {}/a.zarr"),
    "fit": (None, FIT),
    "refit": (FIT, "fit new.csv --label kind --overwrite -o {}/a.zarr"),
    "search": (None, SEARCH),
    "predict": (None, PREDICT),
    "repredict": (f"{PREDICT} -k 1", f"{PREDICT} --overwrite"),
    "map": (f"{MAP} -k 1", f"{MAP} --overwrite"),
    "cv": (None, "cv old.csv --label kind -k 1,3 --folds 2 -o {0}/a.zarr --save-model {0}/b.zarr"),
    "export": (SEARCH, "export {0}/a.zarr -o {0}/a.csv"),
    "report": (SEARCH, "report {0}/a.zarr -o {0}/a.html"),
}
KILLS = [("disk", job) for job in JOBS]
KILLS += [(kind, job) for kind in ("plain", "s3") for job in ("append", "overwrite", "upsert", "delete")]
KILLS += [("plain", "map")]
pytestmark = pytest.mark.timeout(1800)  # Every kill of one job on S3 takes many minutes.
SAMPLE_OR_ALL = [pytest.param(False, id="sample"), pytest.param(True, id="all", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def chunks_of_eight_rows():
    with small_chunks():
        yield


def moments(changes, *, every):
    """A sample has one from each half."""
    pick = random.Random(changes).randrange
    return range(changes) if every else [pick(changes // 2), pick(changes // 2, changes * 3 // 4)]


def saved(place):
    return {name: (Location.of(place) / name).read() for name in files_under(place)}


def restore(place, files):
    Location.of(place).remove()
    Location.of(place).make_folder()
    for name, content in files.items():
        (file := Location.of(place) / name).parent.make_folder()
        file.write(content)


def published(place):
    """What a reader finds under each name."""
    found = {}
    for name in ("a.zarr", "b.zarr", "a.csv", "a.html"):
        if read_manifest(location := Location.of(place) / name) is not None:
            store = open_store(location)
            arrays = {array: store.whole(array) for array in store.arrays}
            if "status_code" in arrays:  # Deleted rows are erased only after the commit.
                live = arrays["status_code"] == 0
                arrays |= {array: arrays[array][live] for array in ("features", "id")}
            found[name] = {array: repr(values.tolist()) for array, values in arrays.items()}
        elif not name.endswith(".zarr") and location.is_local and location.exists():
            found[name] = location.read()
    return found


@pytest.mark.parametrize("every", SAMPLE_OR_ALL)
@pytest.mark.parametrize(("kind", "job"), KILLS)
def test_the_same_command_after_a_kill_gives_the_undisturbed_files(kind, job, every, place):
    write_blobs("old.csv", 18)
    write_blobs("new.csv", 9, seed=1)
    pd.read_csv("old.csv", dtype=str).iloc[[1, 2, 17]].assign(a=0.5).to_csv("mended.csv", index=False)
    if job == "map":
        saved_scene(scene(y=4, x=5)[:2].assign_coords(band=["a", "b"], spatial_ref=0), "scene.nc")
    earlier, line = (one and one.format(place) for one in JOBS[job])
    if earlier:
        cli(earlier)
    start, old = saved(place), published(place)
    cli(line)  # Also warms the children.
    undisturbed, new = saved(place), published(place)
    restore(place, start)
    for at in moments(Child(lambda: cli(line)).changes, every=every):
        restore(place, start)
        assert Child(lambda: cli(line), at).code == KILLED, at
        found = published(place)
        assert all(found.get(name) in (old.get(name), new[name]) for name in new), at
        cli(line)
        assert saved(place) == undisturbed, at
        assert not list(Path().glob("out/.*.tileknn")), at


def numbered(first, count, dtype="uint8", *, append):
    return Write(
        tuple((first, row, f"c{first + row % 2}", f"r{first}-{row}") for row in range(count)), dtype, append
    )


@pytest.mark.parametrize(
    ("kind", "every"),
    [("plain", False), *(pytest.param(kind, True, marks=pytest.mark.slow) for kind in ("plain", "s3"))],
)
@pytest.mark.parametrize(
    "first",
    [numbered(1, 9, append=True), numbered(1, 3, append=False), Delete(("r0-1", "r0-10"))],
    ids=["append", "overwrite", "delete"],
)
def test_a_frozen_run_that_wakes_after_a_takeover_harms_nothing(kind, first, every, place):
    url, old, second = f"{place}/data.zarr", numbered(0, 11, append=False), numbered(2, 14, append=True)
    old.run(url)
    start, takeovers = saved(place), 0
    for at in moments(Child(lambda: first.run(url)).changes, every=every):
        restore(place, start)
        with Child(lambda: first.run(url), at, signal.SIGSTOP) as child:
            assert child.is_frozen, at
            found = stored_rows(url)
            with after_a_lease():
                second.run(url)
            code = child.wake()
        assert found in (old.rows, first.after(old.rows)) and code in (0, 75), at
        is_later = code == 0 and found == old.rows  # It had not yet taken its lease.
        expected = first.after(second.after(found)) if is_later else second.after(found)
        assert stored_rows(url) == expected, at
        check_tidy(place, "data.zarr", beside=False)
        takeovers += code == 75
    assert takeovers


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "s3"])
def test_a_frozen_append_does_not_commit_what_another_run_has_undone(kind, place):
    """The other run finds its own work done, so the root is the same again afterwards."""
    url, old, more = f"{place}/data.zarr", numbered(0, 11, append=False), numbered(0, 9, append=True)
    old.run(url)
    start = saved(place)
    for at in range(Child(lambda: more.run(url)).changes):
        restore(place, start)
        with Child(lambda: more.run(url), at, signal.SIGSTOP) as child:
            if stored_rows(url) != old.rows:  # It has committed.
                break
            with after_a_lease():
                assert old.run(url).summary["already_done"]
            code = child.wake()
        assert (code, stored_rows(url)) in [(0, more.after(old.rows)), (75, old.rows)], at


@pytest.mark.parametrize(("kind", "sequences"), [("disk", 6), ("plain", 6), ("s3", 1)])
def test_random_histories_of_a_dataset(kind, sequences, place):
    seen = Counter()
    for seed in range(sequences):
        Location.of(folder := f"{place}/{seed}").make_folder()
        seen += Sequence(seed, folder, kind).run(steps=6)
    assert seen["kills"], seen
