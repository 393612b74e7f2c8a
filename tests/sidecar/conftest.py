"""Drives the built sidecar over its protocol, with no jail, and so only with the tests' own plugins."""

import json
import socket
import subprocess

import pytest

from dshgate.sandbox_node import sidecar
from tests.support.site import PLUGIN


class SidecarError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


class Sidecar:
    Error = SidecarError

    def __init__(self, site, memory=512 << 20, environment=None):
        self.site = site
        self.log = site.root / "sidecar.log"
        self.received = []  # its notifications and requests
        self.approval = "rejected"
        self._replies = {}
        self._last_id = 0
        self._socket, theirs = socket.socketpair()
        self._lines = self._socket.makefile("rb")
        command = sidecar.argv(sidecar.NODE, sidecar.RUNTIME, memory)
        with theirs, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh", *command],
                stdin=theirs,
                stdout=log,
                stderr=log,
                cwd=site.workspace,
                env={"HOME": str(site.home), "PATH": "/usr/bin:/bin"} | (environment or {}),
            )

    def _write(self, **message):
        self._socket.sendall(json.dumps({"jsonrpc": "2.0"} | message, default=str).encode() + b"\n")

    def notify(self, method, **params):
        self._write(method=method, params=params)

    def send(self, method, **params):
        self._last_id += 1
        self._write(id=self._last_id, method=method, params=params)
        return self._last_id

    def reply(self, request):
        while request not in self._replies:
            line = self._lines.readline()
            assert line, f"the sidecar ended:\n{self.log.read_text()}"
            message = json.loads(line)
            if "method" not in message:
                self._replies[message["id"]] = message
                continue
            self.received.append(message)
            if "id" in message:
                self._write(id=message["id"], result=self.approval)
        answer = self._replies.pop(request)
        if "error" in answer:
            raise SidecarError(**answer["error"])
        return answer["result"]

    def request(self, method, **params):
        return self.reply(self.send(method, **params))

    def package(self, files, name="fixture", **manifest):
        own = {"name": name, "version": "1.0.0", "type": "module", "main": "index.js"} | manifest
        source = self.site.package(name, {"package.json": json.dumps(own)} | files)
        return {"name": name, "root": self.site.folder / source}

    def load(self, *packages, **keys):
        defaults = {"name": "fixture", "workspace": self.site.workspace, "describe": True, "settleMs": 5000}
        return self.request("load", packages=packages, **defaults | keys)

    def load_module(self, code, **keys):
        return self.load(self.package({"index.js": code}), **keys)

    def load_body(self, body, inject=("tools",), **keys):
        """A plugin whose `apply` is `body`, as in `Site.plugin`."""
        return self.load_module(PLUGIN.format(inject=json.dumps(list(inject)), body=body), **keys)

    def call(self, name, **arguments):
        return self.request("call", name=name, arguments=arguments)

    def text(self, name, **arguments):
        result = self.call(name, **arguments)
        assert not result["isError"], result
        return "\n".join(block["text"] for block in result["content"])

    def failure(self, name, **arguments):
        result = self.call(name, **arguments)
        assert result["isError"], result
        return result["content"][0]["text"]

    def heard(self, method):
        return [message["params"] for message in self.received if message["method"] == method]

    def close(self):
        self._lines.close()
        self._socket.close()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


@pytest.fixture
def start_sidecar(site):
    started = []

    def start(**options):
        started.append(Sidecar(site, **options))
        return started[-1]

    yield start
    for one in started:
        one.close()


@pytest.fixture
def car(start_sidecar):
    return start_sidecar()
