"""Ordinary network code works unchanged, with no proxy variable."""

import asyncio
import hashlib
import socket
import urllib.request
from ipaddress import ip_address

import pytest

from tests.egress import world as fixtures
from tests.egress.servers import BLOCK
from tests.egress.world import PROXY

internet, world = fixtures.internet, fixtures.world

SECRETS = {"TOKEN": {"from_env": "TOKEN", "hosts": ["api.test"]}}
GET = "{ path: '/', method: 'GET' }"
WAYS = {"plain": ("http", {}), "spliced": ("https", {}), "intercepted": ("https", SECRETS)}


@pytest.fixture(params=WAYS)
async def way(request, world, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-token-for-tests")
    scheme, secrets = WAYS[request.param]
    async with world.probe("api.test", secrets=secrets, exec=["curl", "/usr/bin/python3"]) as probe:
        yield probe, scheme


async def test_clients(way):
    probe, scheme = way
    url = f"{scheme}://api.test/"
    python = f'import urllib.request as u; print(u.urlopen("{url}").read().decode(), end="")'
    for expression in (
        f"get('{url}')",
        f"get('{url}redirect?/hello')",
        f"new Promise(done => require('{scheme}').get('{url}', done)).then(require('stream/consumers').text)",
        f"new (require('./vendor/undici').Client)('{url}').request({GET}).then(reply => reply.body.text())",
        f"exchange(new WebSocket('{url.replace('http', 'ws')}socket'), 'hello')",
        f"run('curl', '-sS', '{url}')",
        f"run('curl', '-sS', '--http1.0', '{url}')",
        f"run('curl', '-sS', '--http2', '-d', 'x', '-H', 'Expect: 100-continue', '{url}')",
        f"run('/usr/bin/python3', '-c', '{python}')",
    ):
        assert await probe.value(expression) == "hello", expression
    assert await probe.value("Object.keys(process.env).filter(name => /proxy/i.test(name))") == []


async def test_large_bodies_arrive_whole_both_ways(way):
    probe, scheme = way
    digests = await probe.run(f"""
        const body = Buffer.from(await (await fetch('{scheme}://api.test/big?12')).arrayBuffer())
        const post = body => get('{scheme}://api.test/digest', {{ method: 'POST', body, duplex: 'half' }})
        return [await post(body), await post(new Blob([body]).stream())]""")
    assert digests == [hashlib.sha256(BLOCK * 12).hexdigest()] * 2


async def test_a_download_that_is_abandoned_leaves_nothing_in_the_next(way):
    probe, scheme = way
    for _ in range(3):
        await probe.run(
            f"const r = await fetch('{scheme}://api.test/big?500'); await sleep(50); r.body.cancel()"
        )
        assert await probe.value(f"get('{scheme}://api.test/')") == "hello"


async def test_protocols_with_no_name_in_them(world):
    async with world.probe("api.test:25", "api.test:5432") as probe:
        assert await probe.value("talk('api.test', 25, 50, 'EHLO me\\r\\n')") == "220 ready\r\nEHLO me\r\n"
        assert await probe.value("talk('api.test', 5432, '\\0\\0\\0\\b', 20, 'more')") == "\0\0\0\bmore"
        assert await probe.value("talk('api.test', 5432, 'x'.repeat(3e6)).then(t => t.length)") == 3e6
        no_newline = """new Promise(done => {
            const socket = net.connect(25, 'api.test', () => socket.write('ping'))
            socket.on('data', data => String(data).endsWith('ping') && done(socket.destroy() && 'pong'))
        })"""
        assert await probe.value(no_newline) == "pong"


async def test_a_plugin_that_guards_against_private_addresses_is_content(world):
    async with world.probe("api.test", "*.wild.test") as probe:
        for name in ("api.test", "a.wild.test"):
            [address] = await probe.value(f"require('dns').promises.resolve4('{name}')")
            assert ip_address(address).is_global
            assert await probe.value(f"shake({{ host: '{address}', servername: '{name}' }})") == "test CA"


@pytest.mark.parametrize("network", [[], ["api.test:8080"]])
async def test_its_own_loopback_servers_work(world, network):
    async with world.probe(*network) as probe:
        own = await probe.run("""
            const server = require('http').createServer((_, reply) => reply.end('mine'))
            await require('events').once(server.listen(8080, '127.0.0.1'), 'listening')
            return get('http://localhost:8080/')""")
    assert (own, world.connections) == ("mine", [])


async def test_the_proxy_comes_from_the_environment_with_its_exceptions(world, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", "localhost, .wild.test")
    async with world.probe("api.test", "a.wild.test") as probe:
        assert await probe.value("Promise.all([get('https://api.test/'), get('https://a.wild.test/')])")
    assert world.tunnels == ["api.test:443"]


async def test_a_proxy_that_refuses_is_named(world):
    async with world.probe("api.test", egress={"proxy": PROXY.replace("pass", "wrong")}) as probe:
        refused = await probe.refused("get('https://api.test/')")
    assert refused == "api.test:443 (the proxy 10.7.7.7:3128 answered 407)"


SERVE = """
    const server = require('http').createServer((_, reply) => reply.end('inside'))
    await require('events').once(server.listen(%d), 'listening')"""


async def test_only_a_listen_port_is_reached_from_outside(world):
    def fetch(port):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}"
        ) as r:
            return r.read()

    for _ in range(2):  # the port is free again at once
        async with world.probe(listen=["127.0.0.1:3080"]) as probe:
            await probe.run(SERVE % 3080)
            await probe.run(SERVE % 3081)
            assert (
                await asyncio.gather(*(asyncio.to_thread(fetch, 3080) for _ in range(8))) == [b"inside"] * 8
            )
            with pytest.raises(OSError, match="refused"):
                await asyncio.to_thread(fetch, 3081)


async def test_a_listen_port_that_is_taken_is_named(world):
    with socket.create_server(("127.0.0.1", 3082)):
        async with world.probe(listen=["127.0.0.1:3082"]) as probe:
            result = await probe.call("return 1")
    assert result.status == 4
    assert "cannot listen on 127.0.0.1:3082: Address already in use" in result.text
