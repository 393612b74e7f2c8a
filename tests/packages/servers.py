"""A loopback server that plays an npm registry, and a proxy behind which it plays any https site."""

import base64
import datetime
import hashlib
import json
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.packages.making import manifest, tarball

SITES = ("github.com", "codeload.github.com", "files.test")


def _write_certificate(file):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName(map(x509.DNSName, SITES)), False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)


class _Handler(BaseHTTPRequestHandler):
    site = ""

    def do_CONNECT(self):
        self.server.requests.append((f"CONNECT {self.path}", self.headers))
        self.answer(200)
        self.site = "https://" + self.path.removesuffix(":443")
        with suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as tunnel:
            self.rfile, self.wfile = tunnel.makefile("rb"), tunnel.makefile("wb")
            self.handle_one_request()
            self.wfile.close()
        self.wfile = open("/dev/null", "wb")  # noqa: SIM115 - the base class flushes and closes it

    def do_GET(self):
        self.server.requests.append((self.site + self.path, self.headers))
        page = self.server.pages.get(self.site + self.path)
        with suppress(OSError):
            if callable(page):
                page(self)
            elif isinstance(page, str):
                self.answer(302, location=page)
            else:
                self.answer(404 if page is None else 200)
                self.wfile.write(json.dumps(page).encode() if isinstance(page, dict) else page or b"")

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def log_message(self, *_):
        pass


class Web(ThreadingHTTPServer):
    """`pages` maps a path or an https URL to bytes, JSON, a redirect's target or a function."""

    request_queue_size = 64

    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages, self.requests, self.certificate = {}, [], certificate
        _write_certificate(certificate)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, name, version="1.0.0", files=None, latest=True, **fields):
        """Gives the tarball's sha256. Like a mirror's, the record names a tarball elsewhere."""
        code = {"index.js": f"exports.id = '{name}@{version}'"}
        archive = tarball({"package.json": manifest(name, version, **fields)} | code | (files or {}))
        path = f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
        record = self.pages.setdefault("/" + name.replace("/", "%2f"), {"versions": {}, "dist-tags": {}})
        record["versions"][version] = fields | {
            "dist": {"tarball": f"https://files.test{path}", "integrity": integrity}
        }
        if latest:
            record["dist-tags"]["latest"] = version
        self.pages[path] = archive
        return hashlib.sha256(archive).hexdigest()

    def push(self, repository, refs, commit, files):
        archive = tarball(files, top=f"{repository.rpartition('/')[2]}-{commit}/", comment=commit)
        for ref in (*refs, commit):
            target = f"https://codeload.github.com/{repository}/tar.gz/{ref}"
            self.pages |= {f"https://github.com/{repository}/archive/{ref}.tar.gz": target, target: archive}
