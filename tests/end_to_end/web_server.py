"""A web server on loopback that can be given the habits and the faults of real ones."""

import datetime
import gzip
import hashlib
import http.server
import ipaddress
import re
import socket
import ssl
import struct
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

SIGNATURE = "X-Amz-Credential=a%2Fb%7E&X-Amz-Signature=hunter2+%3D/"


class Handler(http.server.BaseHTTPRequestHandler):
    """It has no HEAD. `server.fault(name, headers)` may give a status, "reset" or "cut" for a request."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(OSError):  # The client hangs up on a body that it does not need.
            super().handle()

    def do_GET(self):
        server, habits = self.server, self.server.habits
        path, _, query = self.path.partition("?")
        name = unquote(path).lstrip("/")
        server.requests.append(name)
        server.logins.append(self.headers["Authorization"])
        file, self.fault = server.folder / name, server.fault(name, self.headers)
        if self.fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
        elif isinstance(self.fault, int):
            self.answer(self.fault, **{"Retry_After": server.retry_after} if server.retry_after else {})
        elif server.moved_to:
            self.answer(302, Location=server.moved_to + self.path)
        elif "signed" in habits and query != SIGNATURE:
            self.answer(403)
        elif file.is_file():
            self.send_file(file.read_bytes())
        elif file.is_dir() and "pages" in habits:
            links = (f'<a href="{quote(one.name)}">' for one in (Path(".."), *file.iterdir()))
            self.answer(200, f"<!DOCTYPE html>{''.join(links)}".encode(), Content_Type="text/html")
        else:
            self.answer(403 if "denies" in habits else 404)

    def send_file(self, content):
        habits, status, headers = self.server.habits, 200, {}
        if "tags" in habits:
            headers["ETag"] = self.server.tag or f'"{hashlib.sha1(content).hexdigest()}"'
        if "gzip" in habits:
            content, headers["Content_Encoding"] = gzip.compress(content, 1, mtime=0), "gzip"
        if "ranges" in habits and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, size = int(wanted[1]), len(content)
            content = content[start : int(wanted[2] or size) + 1][: 5000 if "short" in habits else None]
            span = f"{start}-{start + len(content) - 1}" if content else "*"
            status, headers["Content_Range"] = 206 if content else 416, f"bytes {span}/{size}"
        self.answer(status, content, **headers)

    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        if "chunked" in self.server.habits:
            headers["Transfer_Encoding"] = "chunked"
            content = (b"%x\r\n%s\r\n" % (len(content), content) if content else b"") + b"0\r\n\r\n"
        elif "closes" in self.server.habits:
            headers["Connection"] = "close"
        else:
            headers["Content_Length"] = len(content)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.fault == "cut":
            content, self.close_connection = content[: len(content) * 3 // 4], True
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, habits="ranges tags", certificate=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.habits, server.requests, server.logins = Path(folder), habits.split(), [], []
        server.fault, server.moved_to, server.tag = lambda name, headers: None, None, None
        server.retry_after = None
        server.url = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def write_certificate(path):
    """One for 127.0.0.1 that signs itself, with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(host, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)
    return path
