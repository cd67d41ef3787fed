"""A proxy on loopback that gives a real S3 or Azure server the quirks of other people's."""

import http.client
import http.server
import os
import re
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

_LISTED = re.compile(r"(<Key>([^<]*)</Key>.*?<ETag>)[^<]*")
_OF_ONE_HOP = ("connection", "content-length", "transfer-encoding", "expect", "keep-alive")


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


def error(status, code, **headers):
    body = f"<Error><Code>{code}</Code><Message>The server says no</Message></Error>"
    return Answer(status, {"content-type": "application/xml", **headers}, body.encode())


class Request:
    """One request, which a quirk may alter, answer itself or `send` on."""

    def __init__(self, upstream, method, path, headers, body=b""):
        self.upstream, self.method, self.path, self.headers, self.body = upstream, method, path, headers, body
        self.key = unquote(urlsplit(path).path).removeprefix("/tests/")

    def send(self):
        headers = self.headers
        if headers.get("authorization", "").startswith("AWS4"):  # A quirk may have altered what was signed.
            kept = {name: headers[name] for name in headers.keys() - {"authorization", "host", *_OF_ONE_HOP}}
            signed = AWSRequest(self.method, f"http://{self.upstream}{self.path}", kept, self.body)
            keys = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
            S3SigV4Auth(keys, "s3", "us-east-1").add_auth(signed)
            headers = dict(signed.headers)
        with closing(http.client.HTTPConnection(self.upstream)) as connection:
            connection.request(self.method, self.path, self.body or None, headers)
            response = connection.getresponse()
            given = {name.lower(): value for name, value in response.getheaders()}
            return Answer(response.status, given, response.read())


def _with_tags(request, tag_of):
    """Send the request to a server that seems to give the object `key` the ETag `tag_of(key)`."""
    if (wanted := request.headers.pop("if-match", None)) is not None:
        real = Request(request.upstream, "HEAD", request.path, {"authorization": "AWS4"}).send()
        if real.status != 200 or wanted.strip('"') != tag_of(request.key):
            return error(412, "PreconditionFailed")
        request.headers["if-match"] = real.headers["etag"]
    answer = request.send()
    if "etag" in answer.headers:
        answer.headers["etag"] = f'"{tag_of(request.key)}"'
    if "list-type=2" in request.path:
        listing = _LISTED.sub(lambda one: f'{one[1]}"{tag_of(unquote(one[2]))}"', answer.body.decode())
        return answer._replace(body=listing.encode())
    return answer


def one_etag(tag="0" * 32 + "-1"):
    return lambda request: _with_tags(request, lambda key: tag)


def new_etag_for_each_upload():
    uploads = Counter()

    def quirk(request):
        answer = _with_tags(request, lambda key: f"0x8D{uploads[key]:013X}")
        uploads[request.key] += request.method == "PUT" and answer.status == 200
        return answer

    return quirk


def no_checksums():
    def quirk(request):
        if any(name.startswith("x-amz-checksum-crc") for name in request.headers):
            return error(400, "InvalidArgument")
        return request.send()

    return quirk


def no_if_match(spelling='"'):
    """A server that matches no ETag that begins so."""

    def quirk(request):
        if "if-match" in request.headers and request.headers["if-match"].startswith(spelling):
            return error(412, "PreconditionFailed")
        return request.send()

    return quirk


def no_listing():
    return lambda request: (
        error(403, "AccessDenied") if "list" in urlsplit(request.path).query else request.send()
    )


def pending_copies(ending="success"):
    """Azure, where a copy is only made some time after it is accepted, and fails if its source is gone."""
    pending = {}

    def quirk(request):
        if "x-ms-copy-source" in request.headers:
            pending[request.key] = request, time.monotonic() + 0.01
            return Answer(202, {"x-ms-copy-status": "pending"})
        if request.method == "HEAD" and request.key in pending:
            if time.monotonic() < pending[request.key][1]:
                return Answer(200, {"x-ms-copy-status": "pending", "x-ms-blob-type": "BlockBlob"})
            copy = pending.pop(request.key)[0]
            if ending != "success" or copy.send().status != 202:
                return Answer(200, {"x-ms-copy-status": "failed", "x-ms-blob-type": "BlockBlob"})
        return request.send()

    return quirk


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(OSError):  # The client has been killed.
            super().handle()

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        answer = self.server.quirk(Request(self.server.upstream, self.command, self.path, headers, body))
        self.send_response_only(answer.status)
        for name in answer.headers.keys() - _OF_ONE_HOP:
            self.send_header(name, answer.headers[name])
        is_head = self.command == "HEAD"
        self.send_header(
            "content-length", answer.headers.get("content-length", 0) if is_head else len(answer.body)
        )
        self.end_headers()
        self.wfile.write(b"" if is_head else answer.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def proxy_to(url):
    """Yields the proxy, whose `quirk(request)` gives each answer."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as proxy:
        proxy.request_queue_size = 64
        proxy.server_bind()
        proxy.server_activate()
        proxy.upstream, proxy.quirk = urlsplit(url).netloc, Request.send
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
