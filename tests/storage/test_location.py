"""Files behind a URL, on a real web server that fails now and then."""

import gzip
import io
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.storage.readers.array_helpers import assert_rows, counting, read, refusal
from tileknn.errors import RunError
from tileknn.storage.location import Location

X = counting(30_000, 4, dtype="float64") / 8


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.fails(self.server.requests):
            self.send_error(503)
        else:
            self.answer()

    def answer(self):
        content = self.server.files.get(self.path)
        if content is None:
            self.send_error(404)
            return
        asked = self.server.sends_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if asked else 200)
        if asked:
            start, size = int(asked[1]), len(content)
            content = content[start : int(asked[2]) + 1]
            self.send_header("Content-Range", f"bytes {start}-{start + len(content) - 1}/{size}")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(OSError):  # The client hangs up on a body that it does not need.
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("tileknn.storage.location.retries._FIRST_WAIT_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.sends_ranges = {}, 0, True
        server.fails = lambda request: False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def saved(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


FILES = {
    "a.csv": lambda: saved(lambda stream: np.savetxt(stream, X, "%.3f", ",")),
    "a.csv.gz": lambda: gzip.compress(FILES["a.csv"](), 1),
    "a.parquet": lambda: saved(
        lambda stream: pq.write_table(pa.table(list(X.T), list("abcd")), stream, 9000)
    ),
    "a.npy": lambda: saved(lambda stream: np.save(stream, X)),
    "a.npz": lambda: saved(lambda stream: np.savez(stream, X)),
}


@pytest.mark.parametrize("sends_ranges", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_a_failure_in_mid_stream_is_retried(server, name, sends_ranges):
    server.files[f"/{name}"], server.sends_ranges = FILES[name](), sends_ranges
    server.fails = lambda request: request % 2 == 0
    assert_rows(read(f"{server.url}/{name}").features, X)
    assert server.requests > 4


@pytest.mark.parametrize("name", FILES)
def test_a_lasting_failure_is_not_taken_for_damage(server, name):
    server.files[f"/{name}"] = FILES[name]()
    server.fails = lambda request: request > 1
    with pytest.raises(RunError, match="503"):
        read(f"{server.url}/{name}")


@pytest.mark.parametrize("name", ["a.npz", "a.parquet", "a.npy"])
def test_a_cut_file_is_named_as_a_local_one_is(server, name):
    server.files[f"/{name}"] = FILES[name]()[:10]
    assert "cut off or damaged" in refusal(f"{server.url}/{name}")


@pytest.mark.parametrize("sends_ranges", [True, False])
def test_a_long_read_takes_few_requests(server, sends_ranges):
    server.files["/a"] = content = np.random.default_rng(0).bytes(2**24)
    server.sends_ranges = sends_ranges
    with Location.of(f"{server.url}/a").open() as file:
        assert b"".join(iter(lambda: file.read(2**14), b"")) == content
    assert server.requests <= 8
