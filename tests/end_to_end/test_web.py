"""Inputs on real web servers: every format, every habit of a server, and every way to fail."""

import itertools
from collections import defaultdict
from pathlib import Path

import fsspec.config
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tileknn
from tests.commands import cli, contents, process, refusal, summary
from tests.end_to_end.every_format import (
    FILES,
    LABELS,
    ROWS,
    STORES,
    assert_is_rows,
    distances,
    write_every_format,
)
from tests.end_to_end.web_server import SIGNATURE, serving, write_certificate
from tileknn.errors import InputChangedError, RunError
from tileknn.storage.location import Location, redact, retries, web

SERVERS = ["ranges tags pages", "ranges short denies signed", "closes", "chunked", "ranges gzip tags"]


def may_lack_chunks(name):
    return (".zarr" in name or ".h5" in name) and not name.startswith(("ours", "model"))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_WAIT_SECONDS", 0)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_every_format(tmp_path_factory.mktemp("site"))


@pytest.mark.parametrize("habits", SERVERS)
def test_every_format_on_every_server(site, habits):
    with serving(site, habits) as server:
        for name in FILES + STORES:
            url = f"{server.url}/{name}" + f"?{SIGNATURE}" * ("signed" in habits)
            assert_is_rows(url)
            if "signed" in habits:
                assert summary(f"info {url} --verify")["rows"] == len(ROWS)
    assert not {f"{name}/zarr.json" for name in ("a.csv", "a.npy", "a.h5")} & set(server.requests)


@pytest.mark.parametrize("habits", SERVERS[1:3])
@pytest.mark.parametrize("labels", ["labels.npy", "labels.txt", "a.npz/y", "group.zarr/y"])
def test_label_files(site, habits, labels):
    with serving(site, habits) as server:
        train, label = (f"{server.url}/{name}?{SIGNATURE}" for name in ("a.npy", labels))
        assert tileknn.predict(train, ROWS, label=label, k=1).prediction.tolist() == LABELS.tolist()


@pytest.mark.parametrize("name", FILES + STORES)
def test_passing_faults_are_retried_wherever_they_strike(site, name):
    with serving(site, "ranges denies") as server:
        faults = defaultdict(lambda: itertools.cycle([503, 503, None, "reset", 429, "cut", None]))
        server.fault = lambda file, _: next(faults[file])
        assert_is_rows(
            f"{server.url}/{name}", **({"missing_chunks": "fill"} if may_lack_chunks(name) else {})
        )


@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [
        (503, 1, "503 Service Unavailable"),
        ("reset", 1, "Connection"),
        ("cut", 1, "IncompleteRead"),
        (401, 2, "access denied"),
        (403, 2, "expired"),
        (400, 2, "400 Bad Request"),
    ],
)
def test_a_lasting_fault_names_its_cause_and_is_never_absence(site, fault, code, cause):
    def strikes(file, headers):  # Once the rows are asked for.
        is_rows = "/c" in file if "zarr" in file else headers["Range"] not in ("bytes=0-0", "bytes=0-1023")
        return fault if is_rows else None

    with serving(site) as server:
        server.fault = strikes
        for name in [*FILES[:4], "a.npz/x", "a.h5/in/x", "v3.zarr", "sharded.zarr", "ours.zarr"]:
            fill = "--missing-chunks fill" * may_lack_chunks(name)
            assert cause in summary(f"info {server.url}/{name} --verify {fill}", code)["error"]


@pytest.mark.parametrize("name", ["a.csv", "v2.zarr", "a.h5/in/x"])
def test_a_server_that_is_down_or_denies_all(site, name):
    with serving(site) as server:
        server.fault = lambda *_: 403
        assert f"{name}: access denied" in refusal(f"info {server.url}/{name}?{SIGNATURE}")
        server.fault = lambda *_: 500
        assert "500" in summary(f"info {server.url}/{name}", 1)["error"]
        server.fault = lambda *_: 410
        assert "does not exist" in refusal(f"info {server.url}/{name}")


def test_only_a_chunk_that_is_not_found_is_filled(site):
    with serving(site) as server:
        server.fault = lambda name, _: 404 if "c/1" in name else None
        assert "is missing" in refusal(f"info {server.url}/v3.zarr --verify")
        assert (distances(f"{server.url}/v3.zarr", missing_chunks="fill") == 0).sum() == 20


def test_https_needs_a_trusted_certificate(site, here, monkeypatch):
    with serving(site, certificate=write_certificate(here / "server.pem")) as server:
        monkeypatch.setattr(retries, "_FIRST_WAIT_SECONDS", 1000)  # No retry would mend it.
        assert "certificate is not trusted" in refusal(f"info {server.url}/a.csv")
        monkeypatch.setenv("SSL_CERT_FILE", str(here / "server.pem"))
        for name in ("a.parquet", "sharded.zarr", "model.zarr"):
            assert_is_rows(f"{server.url}/{name}")


def test_a_plain_install_reads_the_web(site, here, monkeypatch):
    for extra in ("aiohttp", "requests", "s3fs"):
        Path(f"{extra}.py").write_text("raise ImportError")  # `python -m` looks here first.
    with serving(site) as server:
        assert "40" in process(f"info {server.url}/v3.zarr --verify")[0]


def test_redirects_are_followed_without_the_login(site, monkeypatch):
    with serving(site) as first, serving(site) as second:
        first.moved_to = second.url
        assert_is_rows(f"{first.url.replace('//', '//me:p%40ss@')}/a.parquet")
        monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer t"}})
        assert_is_rows(f"{first.url}/v3.zarr")
        assert set(first.logins) == {"Basic bWU6cEBzcw==", "Bearer t"} and set(second.logins) == {None}
        second.moved_to = first.url
        assert "redirects without end" in refusal(f"info {first.url}/a.csv")


def test_a_proxy_in_the_environment_is_used(site, monkeypatch):
    with serving(site) as proxy, serving(site) as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "localhost")
        assert not Location(f"{server.url}/a.csv").exists()
        assert proxy.requests == [f"{server.url}/a.csv"] and not server.requests


def test_groups_and_globs_need_a_listing(here):
    for version, name in itertools.product((2, 3), ("bare", "whole")):
        zarr.create_group(f"{name}{version}.zarr", zarr_format=version)["in/x y"] = ROWS
    zarr.consolidate_metadata("whole2.zarr")
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata("whole3.zarr")
    Path("parts/more").mkdir(parents=True)
    np.save("parts/a #1.npy", ROWS[:10])
    np.save("parts/more/b.npy", ROWS[10:])
    with serving(here, "pages") as server:
        for name in ("bare2.zarr", "bare3.zarr", "parts/**/*.npy"):
            assert_is_rows(f"{server.url}/{name}")
        assert "is a web page" in refusal(f"info {server.url}/parts")
    for habits in ("", "denies"):
        with serving(here, habits) as server:
            for name in ("whole2.zarr", "whole3.zarr", "bare2.zarr/in/x%20y"):
                assert_is_rows(f"{server.url}/{name}")
            assert "does not list the arrays" in refusal(f"info {server.url}/bare3.zarr")
            assert ("denied" if habits else "as pages") in refusal(f"info {server.url}/parts/*.npy")


@pytest.mark.parametrize(
    "line",
    [
        "import a.npy -o {}/out.zarr",
        "import a.npy -o {}/ours.zarr --append",
        "search a.npy -o {}/out.csv?a=b",
        "search a.npy -o {}/out.zarr --dry-run",
        "fit a.npy --label labels.npy -o {}/model.zarr --overwrite",
    ],
)
def test_a_web_url_is_no_output(site, monkeypatch, line):
    monkeypatch.chdir(site)
    with serving(site) as server:
        assert "a web URL can only be read" in refusal(line.format(server.url))


@pytest.mark.parametrize(
    ("habits", "name", "query"),
    [
        ("ranges tags", "a.zarr", ""),
        ("ranges tags", "a.npy", "?X-Amz-Signature={}"),
        ("ranges", "a.npy", "?X-Amz-Signature={}"),
        ("closes", "a.npy", ""),
    ],
)
def test_a_changed_input_gives_the_new_answer(here, habits, name, query):
    def save(rows):
        np.save("a.npy", rows)
        zarr.create_array("a.zarr", data=rows, chunks=(20, 3), compressors=None, overwrite=True)

    save(ROWS // 2 + 1)
    with serving(here, habits) as server:
        url = f"{server.url}/{name}{query}"
        cli(f"import {url.format(1)} -o out.zarr")
        assert summary(f"import {url.format(2)} -o out.zarr")["already_done"]
        save(ROWS)
        assert "--overwrite" in refusal(f"import {url.format(3)} -o out.zarr")
        cli(f"import {url.format(4)} -o out.zarr --overwrite")
    assert_is_rows("out.zarr")


def test_only_a_strong_etag_of_one_file_is_a_tag(site):
    with serving(site) as server:
        assert Location(f"{server.url}/a.npy?{SIGNATURE}").entry().is_tagged
        assert not Location(f"{server.url}/a.npy?version=2").entry().is_tagged
        server.tag = 'W/"1"'
        assert not Location(f"{server.url}/a.npy").entry().is_tagged


@pytest.mark.parametrize("habits", ["ranges tags", "ranges", ""])
def test_a_file_that_changes_in_mid_read_is_no_mixture(here, habits):
    np.save("a.npy", np.zeros((2**16, 8)))
    asked = itertools.count()

    def rewrite(*_):
        np.save("a.npy", np.full((2**16, 8), float(next(asked))))

    with serving(here, habits) as server:
        server.fault = rewrite
        assert "changed while" in refusal(f"import {server.url}/a.npy -o out.zarr")


@pytest.mark.parametrize("habits", [*SERVERS[2:], "ranges tags", ""])
@settings(max_examples=6)
@given(steps=st.lists(st.tuples(st.integers(0, 70_000), st.integers(0, 30_000)), max_size=5))
def test_a_stream_reads_like_a_file_through_cuts(here, monkeypatch, habits, steps):
    monkeypatch.setattr(web, "_PIECE_BYTES", 2**12)
    content = np.random.default_rng(0).bytes(2**16)
    Path("a.bin").write_bytes(content)
    with serving(here, habits) as server:
        faults = itertools.cycle([None if habits == "closes" else "cut", None])
        server.fault = lambda *_: next(faults)
        location = Location(f"{server.url}/a.bin")
        with location.open() as file:
            for start, count in steps:
                file.seek(start)
                assert file.read(count) == location.read(start, start + count) == content[start:][:count]
            assert file.seek(0, 2) == location.size() == len(content)


def test_a_download_that_starts_again_must_be_the_same_file(here):
    Path("a.bin").write_bytes(b"a" * 2**20)
    with serving(here, "") as server, Location(f"{server.url}/a.bin").open() as file:
        file.read()
        Path("a.bin").write_bytes(b"b" * 2**20)
        with pytest.raises(InputChangedError):
            file.seek(0), file.read()


@pytest.mark.parametrize("cut_request", range(4))
def test_a_body_without_a_length_ends_where_two_answers_do(here, cut_request):
    Path(f"{cut_request}.csv").write_bytes(content := b"1,2\n" * 1000)
    with serving(here, "closes") as server:
        server.fault = lambda *_: "cut" if len(server.requests) == cut_request + 1 else None
        location = Location(f"{server.url}/{cut_request}.csv")
        with location.open() as file:
            assert file.read() == content
        assert location.read() == content and len(server.requests) > cut_request


def test_a_cut_shows_in_gzip_even_without_a_length(site):
    with serving(site, "gzip closes") as server, pytest.raises(RunError, match="ended before"):
        server.fault = lambda *_: "cut"
        Location(f"{server.url}/a.csv").read()


def test_large_files_without_ranges(here):
    rows = np.random.default_rng(0).normal(size=(2**16, 24))  # 12 MB.
    np.save("a.npy", rows)
    pq.write_table(pa.table({f"x{at}": column for at, column in enumerate(rows.T)}), "a.parquet", 2**13)
    zarr.create_array("a.zarr", data=rows, chunks=(2**12, 24), shards=rows.shape, compressors=None)
    with serving(here, "") as server:
        for name in ("a.npy", "a.parquet"):
            cli(f"import {server.url}/{name} -o out.zarr --overwrite")
            assert np.array_equal(zarr.open_array("out.zarr/features")[:], rows)
            assert server.requests.count(name) < 30
        assert "does not send byte ranges" in refusal(f"import {server.url}/a.zarr -o other.zarr")


def test_credentials_in_a_url_reach_no_manifest_log_or_message(site, here):
    with serving(site) as server:
        host = server.url.replace("//", "//user:hunter2@")
        Path("job.toml").write_text(
            f'command = "predict"\ntrain = "{host}/a.npy?hunter2"\nquery = "{host}/a.h5/in/x?a=hunter2"\n'
            f'label = "{host}/labels.txt?it\'s=hunter2"\noutput = "out.zarr"\nreport = "out.html"'
        )
        shown = cli("run job.toml --json").output
        shown += cli(f"search '{host}/gone.npy?a=b c&d=hunter2' -o other.zarr", 2).output
        for name, option in itertools.product(("a.npy", "a.csv", "ours.zarr"), ("--label", "--id")):
            shown += cli(f"search {host}/{name} {option} {host}/gone.npy?hunter2 -o other.zarr", 2).output
        shown += cli(f"info {host.replace('hunter2', 'hunter2/hunter2')}/a.npy", 2).output
        server.fault = lambda *_: "reset"
        shown += cli(f"info {host}/a.npy?hunter2", 1).output
    assert "hunter2" not in shown + str({**contents("."), "job.toml": ""})
    assert redact("http://host:80/me@home/a.csv") == "http://host:80/me@home/a.csv"
