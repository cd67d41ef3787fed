"""Each crossing of a question, its rows and a plan gives the oracle's bits, or is refused as documented."""

import itertools
import math
import tempfile
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree

import tileknn
from tests import oracle
from tests.cells import force_cells, force_codes
from tests.end_to_end.deaths import small_chunks
from tests.jobs.questions import assert_flat, assert_padded, clustered, on_a_grid, tied
from tests.pipeline.kernels.samples import never_constant

SPARSE_WIDTH = 80  # Narrower rows would be filled.
RADII = {"euclidean": 1.5, "manhattan": 2.0, "cosine": 0.05, "sqeuclidean": 2.0, "correlation": 0.02}
TREE_COLUMNS = 8
ON_DISK = ("file", "dataset", "model")


@dataclass(frozen=True)
class Crossing:
    """One job, with all that could change its way but not its answer."""

    seed: int
    command: str  # Or "vote", which is a search and then `predict --from`.
    rows: int
    queries: int | None
    is_sparse: bool
    metric: str
    k: int | None
    radius: float | None
    among: str | None
    text_groups: bool
    include_self: bool
    query_range: tuple[int, int] | None
    bad_rows: bool
    ids: bool
    source: str
    appends: int  # Before each, the output is brought up to date.
    to_disk: bool
    cells: tuple[str, bool] | None
    plan: dict
    codes: bool  # Whether a model has codes, unless it has cells, and bundles of its groups.
    where: bool
    deletes: bool  # After the import, and after each append.

    @property
    def loses_rows(self):
        return self.deletes and self.ids and self.source in ("dataset", "model")

    def live(self, rows):
        return np.arange(rows) % 7 != 3 if self.loses_rows else np.ones(rows, bool)

    @property
    def is_refused(self):
        return (self.include_self and self.queries is not None) or (
            self.command == "predict" and self.queries is None
        )


@st.composite
def crossings(draw):
    """The choices come from one seed, since Hypothesis would repeat most of an example in the next."""
    random = np.random.default_rng(seed := draw(st.integers(0, 2**32)))

    def pick(*choices):
        return choices[random.integers(len(choices))]

    command = pick("search", "search", "search", "search", "predict", "vote", "dedup")
    is_search, is_dedup, is_odd = command == "search", command == "dedup", random.random() < 0.05
    rows, metric, k = int(random.integers(60, 300)), pick(*RADII), pick(1, 3, 8, 20)
    has_queries = not is_dedup and (not is_odd if command == "predict" else pick(True, False))
    queries = int(random.integers(20, 150)) if has_queries else None
    k, radius = pick((k, None), (None, RADII[metric]), (k, RADII[metric])) if is_search else (k, None)
    source = pick("memory", "file", "dataset", "dataset", "model")
    appends = pick(0, 1, 2) if is_search and source == "dataset" else 0
    return Crossing(
        seed=seed,
        command=command,
        rows=rows,
        queries=queries,
        is_sparse=pick(False, False, True),
        metric=metric,
        k=None if is_dedup else k,
        radius=pick(0.0, RADII[metric]) if is_dedup else radius,
        among=None if is_dedup else pick(None, "same-group", "other-groups"),
        text_groups=pick(False, True),
        include_self=command in ("search", "vote") and (is_odd if has_queries else pick(False, True)),
        query_range=None if is_dedup else pick(None, None, (7, 10**6), (3, 17)),
        bad_rows=pick(False, True),
        ids=pick(False, True),
        source=source,
        appends=appends,
        to_disk=bool(appends) or pick(False, True),
        cells=pick(None, (pick("boxes", "centers") if metric != "manhattan" else "boxes", pick(False, True))),
        plan={
            "workers": pick(1, 2, 3),
            "block_rows": pick(None, 32, 100),
            "span_rows": pick(None, 50, 130),
            "memory": pick(None, "600MB"),
        },
        codes=pick(False, True),
        where=pick(False, False, True),
        deletes=pick(False, True, True),
    )


@dataclass(frozen=True)
class Table:
    """Rows with their roles."""

    values: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    ids: np.ndarray

    def __getitem__(self, rows):
        return Table(self.values[rows], self.labels[rows], self.groups[rows], self.ids[rows])

    def usable(self, metric):
        is_finite = np.isfinite(self.values).all(axis=1)
        if metric == "correlation":
            return is_finite & (self.values != self.values[:, :1]).any(axis=1)
        return is_finite & self.values.any(axis=1) if metric == "cosine" else is_finite


def table_of(case, rows, name):
    random = np.random.default_rng([case.seed, len(name), rows])
    values = tied(rows, seed=random.integers(2**32))
    values[~values.any(axis=1), 0] = 1
    values = never_constant(values) if case.metric == "correlation" else values
    if case.is_sparse:
        columns = np.arange(3) * 30 + random.integers(0, 2, (rows, 3))
        values, few = np.zeros((rows, SPARSE_WIDTH)), values
        np.put_along_axis(values, columns, few, axis=1)
    if case.bad_rows:
        values[random.random(rows) < 0.05, 0] = np.nan
        values[random.random(rows) < 0.05] = 0  # Bad only under cosine and correlation.
    groups = random.geometric(0.2, rows)
    groups = np.char.add("g", groups.astype(str)) if case.text_groups else groups
    ids = np.array([f"{name}-é{row}" for row in range(rows)])
    return Table(values, random.choice(list("pqr"), rows), groups, ids)


def handed_over(case, table, name, roles):
    """The rows, and the options for their `roles`: as objects, or as files."""
    rows = scipy.sparse.csr_array(table.values) if case.is_sparse else table.values
    columns = {"label": table.labels, "group": table.groups, "id": table.ids}
    options = {role: columns[role.removeprefix("query_")] for role in roles}
    if case.source not in ON_DISK:
        return rows, options
    for role, values in options.items():
        np.save(f"{name}-{role}.npy", values)
    file = f"{name}.npz" if case.is_sparse else f"{name}.npy"
    (scipy.sparse.save_npz if case.is_sparse else np.save)(file, rows)
    return file, {role: f"{name}-{role}.npy" for role in roles}


def answer(case, train, query):
    """What tileknn gives."""
    votes, skip = case.command in ("predict", "vote"), {"bad_rows": "skip"} if case.bad_rows else {}
    shared = ["group"] * (case.among is not None) + ["id"] * case.ids
    stored = shared + ["label"] * (votes or case.where)

    def delete(rows):
        if case.loses_rows:
            tileknn.delete("rows.zarr", train.ids[:rows][~case.live(rows)])

    sizes = [case.rows - 15 * left for left in range(case.appends, -1, -1)]
    source, options = handed_over(case, train[: sizes[0]], "train", stored)
    if case.source in ("dataset", "model"):
        tileknn.import_data(source, output="rows.zarr", **options, **skip)
        source, options = "rows.zarr", {}
        delete(sizes[0] // (1 + case.appends))
    if case.source == "model":
        tileknn.fit(source, metric=case.metric, output="model.zarr", **skip)
        source = "model.zarr"
    inputs = [source]
    if query is not None:
        queries, roles = handed_over(case, query, "query", [f"query_{role}" for role in shared])
        inputs, options = [source, queries], options | roles
    question = {"metric": case.metric, "k": case.k, "radius": case.radius, "among": case.among}
    question["rows"] = case.query_range and "{}:{}".format(*case.query_range)
    question["where"] = "label != 'q'" if case.where else None
    plan = {name: value for name, value in case.plan.items() if value is not None}
    options |= {name: value for name, value in question.items() if value is not None} | skip | plan
    output = {"output": "out.zarr"} if case.to_disk else {}
    if case.command == "dedup":
        return tileknn.dedup(source, **options, **output)
    if case.command == "predict":
        return tileknn.predict(source, inputs[1] if query else None, ties="lowest", **options, **output)
    options["include_self"] = case.include_self
    if case.command == "vote":
        tileknn.search(*inputs, **options | {"k": case.k + 2}, output="near.zarr")
        roles = {name: options[name] for name in ("label", "id", "query_id") if name in options}
        plan |= {"block_rows": None, "span_rows": None}  # They size a search, and a vote has none.
        plan.pop("span_rows", None)  # A vote searches no training rows.
        return tileknn.predict(*inputs, from_="near.zarr", k=case.k, ties="lowest", **roles, **plan, **output)
    for start, stop in itertools.pairwise(sizes):
        tileknn.search(*inputs, **options, **output, update=True)
        more, roles = handed_over(case, train[start:stop], f"from-{start}", stored)
        tileknn.import_data(more, output=source, append=True, **roles, **skip)
        delete(stop)
    return tileknn.search(*inputs, **options, **output, update=bool(case.appends))


def asked_rows(case, train, query):
    return query.usable(case.metric) if query else train.usable(case.metric) & case.live(case.rows)


def passing(case, table):
    return (table.labels != "q") | (not case.where)


def expected_lists(case, train, query):
    """The oracle's list for every query, bad ones too, with the training rows' own positions."""
    rows, is_asked = (
        np.flatnonzero(train.usable(case.metric) & case.live(case.rows)),
        asked_rows(case, train, query),
    )
    asked = (query or train)[is_asked]
    found = oracle.lists(
        train.values[rows],
        query and asked.values,
        case.metric,
        radius=math.inf if case.radius is None else case.radius,
        k=case.k,
        among=case.among,
        groups=(train.groups[rows], asked.groups),
        where=passing(case, train[rows]),
    )
    lists = [(np.empty(0), np.empty(0, int))] * len(is_asked)
    for row, (distances, places) in zip(np.flatnonzero(is_asked), found, strict=True):
        lists[row] = distances, rows[places]
        if case.include_self and case.command == "search":
            lists[row] = np.append(0, distances), np.append(row, rows[places])
    return lists


def check_duplicates(case, train, found):
    rows = np.flatnonzero(asked_rows(case, train, None) & passing(case, train))
    distances, originals = np.full(case.rows, np.nan), np.full(case.rows, -1)
    distances[rows], places = oracle.duplicates(train.values[rows], case.radius, case.metric)
    originals[rows] = np.where(places < 0, -1, rows[places])
    np.testing.assert_array_equal(found.duplicate_of, originals)
    np.testing.assert_array_equal(found.distance, distances)
    np.testing.assert_array_equal(found.keep, (originals < 0) & case.live(case.rows))
    if case.ids:
        assert found.duplicate_id.tolist() == np.append(train.ids, "")[originals].tolist()


def check_neighbors(case, train, query, found):
    asked = slice(*case.query_range or (None,))
    lists = expected_lists(case, train, query)[asked]
    if case.radius is None:
        assert found.indices.shape[1] == case.k + (case.include_self and case.command == "search")
    (assert_padded if case.radius is None else assert_flat)(found, lists)
    is_usable = asked_rows(case, train, query)[asked]
    np.testing.assert_array_equal(np.isin(found.status.tolist(), ["ok", "no neighbor"]), is_usable)
    if case.ids:
        ids = query.ids if query else np.where(case.live(case.rows), train.ids, "")
        assert found.id.tolist() == ids[asked].tolist()
        assert found.neighbor_id.tolist() == np.append(train.ids, "")[found.indices].tolist()
    if case.command != "search":
        counts = [Counter(sorted(train.labels[rows])) for _, rows in lists]
        assert found.prediction.tolist() == [max(one, key=one.get, default="") for one in counts]


def check(case):
    train = table_of(case, case.rows, "training")
    query = case.queries and table_of(case, case.queries, "query")
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        pytest.MonkeyPatch.context() as patch,
        small_chunks(64),
    ):
        if case.cells is not None and not case.is_sparse:  # Sparse rows get none.
            force_cells(patch.setattr, case.cells[0], arranged_queries=case.cells[1], piece_bytes=2**16)
        if case.codes:
            force_codes(patch.setattr, lone_rows=case.seed % 3 > 0)
        if case.is_refused:
            with pytest.raises(tileknn.InputError, match=r"(?i)query"):
                answer(case, train, query)
        elif case.command == "dedup":
            check_duplicates(case, train, answer(case, train, query))
        else:
            check_neighbors(case, train, query, answer(case, train, query))


@settings(max_examples=60, phases=[Phase.generate])
@given(crossings())
def test_any_crossing_gives_the_oracles_bits(case):
    check(case)


@settings(max_examples=40, phases=[Phase.generate])
@given(crossings(), st.booleans())
def test_any_crossing_with_cells_that_never_touches_the_disk(case, arranged_queries):
    changes = {"source": "memory", "to_disk": False, "appends": 0, "is_sparse": False}
    check(replace(case, cells=("boxes", arranged_queries), **changes))


@settings(max_examples=25, phases=[Phase.generate])
@given(crossings())
def test_any_crossing_on_a_model_with_codes(case):
    metric = "euclidean" if case.metric == "manhattan" else case.metric
    check(replace(case, source="model", codes=True, cells=None, appends=0, is_sparse=False, metric=metric))


@pytest.mark.slow
@settings(max_examples=250, phases=[Phase.generate])
@given(crossings())
def test_many_more_crossings(case):
    check(case)


def nearest_of_many(train, queries, k, radius=math.inf):
    """What `oracle.lists` gives under euclidean, as flat arrays, for far more rows than it could take.

    SciPy's tree of the first columns only lists candidates, with room for its rounding: no pair is nearer in
    all columns than in some. The oracle measures and orders them.
    """
    is_self_search, tree = queries is None, cKDTree(train[:, :TREE_COLUMNS], balanced_tree=False)
    queries = train if is_self_search else queries

    def measured(owners, rows):
        differences = train[rows].astype(float) - queries[owners]
        return oracle.all_distances(differences, np.zeros((1, train.shape[1])))[0]

    reach = radius
    if k is not None:  # Any k rows give a limit.
        _, some = tree.query(queries[:, :TREE_COLUMNS], k + 1)
        reach = np.minimum(radius, np.max([measured(slice(None), rows) for rows in some.T], axis=0))
    candidates = tree.query_ball_point(queries[:, :TREE_COLUMNS], reach * (1 + 1e-9))
    owners = np.repeat(np.arange(len(queries)), [len(rows) for rows in candidates])
    rows = np.fromiter(itertools.chain.from_iterable(candidates), int)
    distances = measured(owners, rows)
    order = np.lexsort((rows, distances, owners))
    order = order[((distances <= radius) & ~(is_self_search & (rows == owners)))[order]]
    if k is not None:
        order = order[np.arange(len(order)) - np.searchsorted(owners[order], owners[order]) < k]
    return distances[order], rows[order], np.searchsorted(owners[order], np.arange(len(queries) + 1))


@pytest.mark.parametrize(("k", "radius"), [(4, math.inf), (None, 4.0), (4, 4.0)])
def test_the_oracle_for_many_rows_is_the_oracle(k, radius):
    for queries in (None, tied(50, 10, seed=1)):
        expected = oracle.flat(oracle.lists(tied(200, 10), queries, k=k, radius=radius))
        np.testing.assert_equal(nearest_of_many(tied(200, 10), queries, k, radius), expected)


def search_and_check(train, queries=None, *, source=None, k=None, radius=None, **options):
    """Checks every query, and returns the summary."""
    question = {name: value for name, value in {"k": k, "radius": radius}.items() if value is not None}
    found = tileknn.search(source or train, queries, output="near.zarr", workers=2, **question, **options)
    distances, indices, offsets = nearest_of_many(train, queries, k, radius or math.inf)
    np.testing.assert_array_equal(found.indices.ravel(), indices)
    np.testing.assert_array_equal(found.distances.ravel(), distances)
    if radius is not None:
        np.testing.assert_array_equal(found.offsets, offsets)
    return found.summary


@pytest.mark.usefixtures("here")
class TestThePlannersOwnChoice:
    """Nothing is forced, and every query is checked."""

    def test_every_row(self):
        summary = search_and_check(on_a_grid(12_000, 8, 16), on_a_grid(9_000, 8, 16, seed=1), k=5)
        assert "cells" not in summary and summary["route"] == "every row"

    def test_a_models_cells(self):
        tileknn.fit(train := on_a_grid(150_000, 3, 256), output="model.zarr")
        summary = search_and_check(train, on_a_grid(5_000, 3, 256, seed=1), source="model.zarr", k=7)
        assert summary["cells"]["skipped"] > 0.9

    @pytest.mark.slow
    def test_trees(self):
        summary = search_and_check(on_a_grid(150_000, 2, 1024), k=4, memory="4GB")
        assert "cells" not in summary and "KD-tree" in summary["kernels"]

    @pytest.mark.slow
    def test_boxes(self):
        assert search_and_check(on_a_grid(1_200_000, 2, 4096), k=2, memory="600MB")["cells"]["skipped"] > 0.9

    @pytest.mark.slow
    def test_boxes_within_a_radius(self):
        summary = search_and_check(on_a_grid(600_000, 3, 512), radius=3 / 512, memory="600MB")
        assert summary["cells"]["skipped"] > 0.9

    @pytest.mark.slow
    def test_centers(self):
        assert search_and_check(clustered(100_000), k=5)["cells"]["skipped"] > 0.5

    @pytest.mark.slow
    def test_bundles_of_groups(self):
        train, groups = on_a_grid(1_200_000, 2, 128), np.random.default_rng(1).integers(0, 2000, 1_200_000)
        options = {"among": "same-group", "memory": "600MB", "workers": 2, "output": "near.zarr"}
        found = tileknn.search(train, group=groups, k=3, **options)
        assert found.summary["cells"]["skipped"] > 0.99
        for rows in np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1]):
            distances, places, _ = nearest_of_many(train[rows], None, 3)
            np.testing.assert_array_equal(found.indices[rows].ravel(), rows[places])
            np.testing.assert_array_equal(found.distances[rows].ravel(), distances)
