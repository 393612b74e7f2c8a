"""A small internet inside the tests' own network namespace, and a plugin that runs what a test gives it.

Every address here, "public" or not, is one that the fixture puts on that namespace's loopback device.
"""

import json
import os
import shutil
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.trust.audit import read_records
from tests.egress import servers
from tests.egress.namespace import own_addresses, own_files
from tests.egress.servers import Echo, Mail, Nameserver, Server, Tunnels, Web
from tests.support.site import REPOSITORY, Site

PUBLIC, ELSEWHERE, PRIVATE, LINK_LOCAL, FAKE = "44.0.0.1", "44.0.0.2", "10.7.7.7", "169.254.7.7", "198.18.7.7"
NAMESERVER, OWN = "10.7.7.53", "44.0.0.9"
PROXY = f"http://me:pass%20word@{PRIVATE}:3128"
ZONE = {
    "api.test": [PUBLIC],
    "other.test": [PUBLIC],
    "a.wild.test": [PUBLIC],
    "wild.test": [PUBLIC],
    "notwild.test": [PUBLIC],
    "impostor.test": [PUBLIC],  # the certificate is not for this name
    "private.test": [PRIVATE],
    "local.test": ["127.0.0.1"],
    "link.test": [LINK_LOCAL],
    "mapped.test": [f"::ffff:{PRIVATE}"],
    "mixed.test": [PUBLIC, PRIVATE],
    "fake.test": [FAKE],
    "own.test": [OWN],
}
RESOLVER = {
    "/etc/resolv.conf": f"nameserver {NAMESERVER}\nsearch corp.test\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: dns\n",
}

PROBE = r"""
const net = require('net'), tls = require('tls')
const helpers = {
  require, sleep, config, net, tls,
  get: async (url, options) => (await fetch(url, options)).text(),
  // What `work` gives, or "failed".
  attempt: work => work.catch(() => 'failed'),
  // Sends each piece, pausing where there is a number, then finishes; gives all that came back.
  talk: (host, port, ...pieces) => new Promise(done => {
    let heard = ''
    const socket = net.connect({ host, port, noDelay: true }, async () => {
      for (const piece of pieces) typeof piece === 'number' ? await sleep(piece) : socket.write(piece)
      socket.end()
    })
    socket.on('data', data => heard += data)
    socket.on('error', () => heard ||= 'failed').on('close', () => done(heard))
  }),
  shake: options => new Promise(done => {
    const socket = tls.connect({ port: 443, rejectUnauthorized: false, ...options })
    socket.on('error', () => done('failed')).on('close', () => done('failed'))
    socket.on('secureConnect', () => { done(socket.getPeerCertificate().issuer.CN); socket.destroy() })
  }),
  exchange: (socket, text) => new Promise((done, fail) => {
    Object.assign(socket, { onopen: () => socket.send(text), onerror: fail })
    socket.onmessage = message => { done(message.data); socket.close() }
  }),
  run: (program, ...args) => new Promise(done => require('child_process').execFile(
    program, args, (error, out, err) => done(error ? `failed: ${err}` : out))),
}
const AsyncFunction = (async () => {}).constructor
tool('js', async ({ code }) =>
  ({ value: await new AsyncFunction(...Object.keys(helpers), code)(...Object.values(helpers)) }))
"""


class World:
    def __init__(self, folder):
        self.folder = folder
        names = [name for name in ZONE if name != "impostor.test"]
        self.ca_file, self.tls = servers.make_certificate(folder, [*names, PUBLIC])
        self.tls.sni_callback = lambda _, name, __: self.tls_names.append(name)
        self.site = Site(folder / "deployer")
        self.entry = self.site.plugin("probe", PROBE, config={"token": "${TOKEN}"})
        undici = REPOSITORY / "tests/npm/egress/node_modules/undici"
        shutil.copytree(undici, self.site.folder / "plugins/probe/vendor/undici")
        self.site.deploy({"probe": self.entry})
        self.forget()

    def forget(self):
        self.zone, self.release = dict(ZONE), threading.Event()
        self.queries, self.connections, self.requests, self.tls_names, self.tunnels = [], [], [], [], []

    def servers(self):
        yield Nameserver(self, NAMESERVER)
        for address in (PUBLIC, ELSEWHERE, OWN, PRIVATE, LINK_LOCAL, FAKE):
            yield Server(self, address, 80, Web)
        for address, port in ((PUBLIC, 8080), ("127.0.0.1", 4180), ("127.0.0.1", 4181), ("::1", 4182)):
            yield Server(self, address, port, Web)
        yield Server(self, PUBLIC, 443, Web, tls=True)
        yield Server(self, PUBLIC, 8443, Web, tls=True)
        yield Server(self, PUBLIC, 25, Mail)
        yield Server(self, PUBLIC, 5432, Echo)
        yield Server(self, PRIVATE, 3128, Tunnels)

    def grant(self, *network, egress=None, **grants):
        egress = {"ca_file": self.ca_file} | (egress or {})
        self.site.write_policy({"probe": self.entry | {"network": network} | grants}, egress=egress)

    @asynccontextmanager
    async def probe(self, *network, **grants):
        self.grant(*network, **grants)
        async with self.site.gateway() as gateway:
            yield Probe(gateway)
        assert [r for r in read_records(self.site.state) if str(r.get("status")).startswith("fault")] == []

    def hosts_served(self):
        return [request["headers"].get("host") for request in self.requests]


class Probe:
    def __init__(self, gateway):
        self.gateway = gateway

    async def call(self, code):
        return await self.gateway.call("js", {"code": code}, Caller("test"))

    async def run(self, code):
        """What the body of an async function returns."""
        result = await self.call(code)
        assert result.ok, f"{result.text}\n{result.advice}"
        return json.loads(result.text).get("value")

    async def value(self, expression):
        return await self.run(f"return {expression}")

    async def refusals(self, expression):
        """Asserts that it throws or gives "failed"; returns the denials."""
        result = await self.call(
            f"if (String(await ({expression})).includes('failed')) throw new Error('no')"
        )
        assert not result.ok, "it was let through"
        return result.denials

    async def refused(self, expression):
        return " | ".join(denial.target for denial in await self.refusals(expression))


def descendants(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            found += [child, *descendants(child)]
    return found


def egress_processes(parent=None):
    pids = descendants(parent or os.getpid())
    return [pid for pid in pids if b"egress.server" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    with own_addresses(f"{OWN}/24", PRIVATE, LINK_LOCAL, FAKE, NAMESERVER), own_files(folder, RESOLVER):
        made = World(folder)
        running = [servers.serve(server) for server in made.servers()]
        yield made
        for server in running:
            server.shutdown()
            server.server_close()


@pytest.fixture
def world(internet, site, monkeypatch):
    """`site` is here for the environment that it clears."""
    monkeypatch.setenv("HOME", str(internet.site.home))
    internet.forget()
    return internet
