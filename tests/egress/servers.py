"""Real DNS, HTTP, TLS, WebSocket, git, mail and proxy servers that remember what reached them."""

import base64
import gzip
import hashlib
import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address
from urllib.parse import urlsplit

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

BLOCK = bytes(range(256)) * 4096  # 1 MiB
PATIENCE = 60


def make_certificate(folder, names):
    """Returns an authority's file, and a server context for these names under it."""
    key = ec.generate_private_key(ec.SECP256R1())
    now, pem = datetime.now(UTC), serialization.Encoding.PEM

    def sign(subject, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("test CA", subject))
        period = now - timedelta(days=1), now + timedelta(days=1)
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), *period
        )
        return draft.add_extension(extension, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)

    subjects = [x509.IPAddress(ip_address(n)) if n[0].isdigit() else x509.DNSName(n) for n in names]
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "ca.pem").write_bytes(sign("test CA", x509.BasicConstraints(True, None)))
    (folder / "server.pem").write_bytes(sign("server", x509.SubjectAlternativeName(subjects)) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return folder / "ca.pem", context


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, world, address, port, handler, tls=False):
        self.world, self.tls = world, tls
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), handler)

    def finish_request(self, request, client_address):
        self.world.connections.append(self.server_address[:2])
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            with self.world.tls.wrap_socket(request, server_side=True) if self.tls else request as stream:
                super().finish_request(stream, client_address)
        except OSError:
            pass  # a refused client is reset


class Nameserver(socketserver.UDPServer):
    def __init__(self, world, address):
        self.world = world
        super().__init__((address, 53), None)

    def finish_request(self, request, client_address):
        query = dns.message.from_wire(request[0])
        question, reply = query.question[0], dns.message.make_response(query, recursion_available=True)
        name, kind = question.name.to_text(omit_final_dot=True), dns.rdatatype.to_text(question.rdtype)
        self.world.queries.append((name, kind))
        addresses = self.world.zone.get(name)
        if addresses is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif fitting := [a for a in addresses if kind == ("AAAA" if ":" in a else "A")]:
            reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", kind, *fitting))
        request[1].sendto(reply.to_wire(), client_address)


class Web(BaseHTTPRequestHandler):
    """The first part of the path picks a page_ method."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.world, self.url = self.server.world, urlsplit(self.path)
        self.body = self.read_body()
        self.token = self.headers.get("Authorization", "")
        self.world.requests.append(self.seen())
        getattr(self, "page_" + self.url.path.split("/")[1], self.page_hello)()

    do_POST = do_GET

    def seen(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        return {"path": self.path, "headers": headers, "body": self.body[:200].decode("latin-1")}

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, body, status=200, **headers):
        self.begin(status, Content_Length=len(body), **headers)
        self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def page_hello(self):
        self.reply(b"hello")

    def page_digest(self):
        self.reply(hashlib.sha256(self.body).hexdigest().encode())

    def page_big(self):
        count = int(self.url.query)
        self.begin(Content_Length=count * len(BLOCK))
        for _ in range(count):
            self.wfile.write(BLOCK)

    def page_echo(self):
        self.reply(json.dumps(self.seen()).encode(), X_Echo=self.token)

    def page_redirect(self):
        self.reply(b"", 307, Location=self.url.query)

    def page_dribble(self):
        self.begin(Transfer_Encoding="chunked")
        for byte in self.token.encode():
            self.chunk(bytes([byte]))
        self.chunk(b"")

    def page_packed(self):
        self.reply(gzip.compress(self.token.encode() + BLOCK), Content_Encoding=self.url.query)

    def page_events(self):
        """The second event waits for /release."""
        self.begin(Transfer_Encoding="chunked")
        self.chunk(b"data: first\n\n")
        self.chunk(b"data: second\n\n" if self.world.release.wait(PATIENCE) else b"too late")
        self.chunk(b"")

    def page_release(self):
        self.world.release.set()
        self.page_hello()

    def page_socket(self):
        """Answers one short message with it and the Authorization header, cut into two frames."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.begin(101, Upgrade="websocket", Connection="Upgrade", Sec_WebSocket_Accept=accept)
        size, mask = self.rfile.read(2)[1] & 0x7F, self.rfile.read(4)
        text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
        text += self.token.encode()
        for flags, part in ((0x01, text[:-3]), (0x80, text[-3:])):
            self.wfile.write(bytes([flags, len(part)]) + part)
        self.rfile.read(2)
        self.close_connection = True

    def page_git(self):
        if self.token != self.world.git_login:
            return self.reply(b"", 401, WWW_Authenticate='Basic realm="git"')
        self.world.during_git()
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.world.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH_INFO": self.url.path.removeprefix("/git"),
            "QUERY_STRING": self.url.query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        done = subprocess.run(["git", "http-backend"], env=variables, input=self.body, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        return self.reply(body, **dict(line.split(": ", 1) for line in head.decode().splitlines()))


class Mail(socketserver.BaseRequestHandler):
    """Speaks first, as SMTP does; then echoes, in TLS after STARTTLS."""

    def handle(self):
        stream = self.request
        stream.sendall(b"220 ready\r\n")
        while data := stream.recv(65536):
            stream.sendall(data)
            if data == b"STARTTLS\r\n":
                stream = self.server.world.tls.wrap_socket(stream, server_side=True)
        stream.close()


class Echo(socketserver.BaseRequestHandler):
    """Waits for the client's end, and only then answers."""

    def handle(self):
        with self.request.makefile("rb") as incoming:
            self.request.sendall(incoming.read())


class Tunnels(Web):
    """An upstream proxy that resolves names from the world's zone, without DNS."""

    def do_CONNECT(self):
        world = self.server.world
        world.tunnels.append(self.path)
        if self.headers.get("Proxy-Authorization") != "Basic " + base64.b64encode(b"me:pass word").decode():
            return self.reply(b"", 407)
        name, _, port = self.path.rpartition(":")
        self.close_connection = True
        with socket.create_connection((world.zone[name][0], int(port))) as server:
            self.begin()
            other = {self.connection: server, server: self.connection}
            while ready := select.select(list(other), [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                other[ready[0]].sendall(data)
        return None


def serve(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    return server
