"""A secret is filled in at its place, for its hosts, and is found nowhere else.

Where a test asks what a plugin saw, the plugin reverses the text, or the gateway's own scrubbing of
results would hide a leak.
"""

import asyncio
import base64
import json
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from dshgate.gateway.egress.secrets import placeholder
from dshgate.gateway.runtime import supervisor
from tests.egress import world as fixtures
from tests.egress.world import PROXY, descendants

internet, world = fixtures.internet, fixtures.world

VALUE = "tok/" + os.urandom(12).hex() + "+end"
STARS, STAND_IN = "*" * len(VALUE), placeholder("TOKEN")
BEARER = "{ headers: { authorization: `Bearer ${process.env.TOKEN}` } }"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)


def secret(*hosts, **keys):
    return {"TOKEN": {"from_env": "TOKEN", "hosts": hosts} | keys}


async def seen_inside(probe, expression):
    return (await probe.value(f"[...await ({expression})].reverse().join('')"))[::-1]


def authorizations(world):
    return [seen["headers"].get("authorization") for seen in world.requests]


def written(world):
    files = [path for path in world.site.state.root.rglob("*") if path.is_file()]
    return b"".join(path.read_bytes() for path in files if "store" not in path.parts)


async def test_the_plugin_has_a_placeholder_and_the_host_gets_the_value(world):
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        assert await probe.value("[process.env.TOKEN, config.token]") == [STAND_IN, STAND_IN]
        for _ in range(3):
            assert await probe.value(f"get('https://api.test/', {BEARER})") == "hello"
    assert authorizations(world) == [f"Bearer {VALUE}"] * 3
    assert len(world.connections) < 3


async def test_it_is_filled_in_for_its_own_host_and_port_alone(world, monkeypatch):
    monkeypatch.setenv("OTHER", "another-value")
    secrets = secret("api.test") | {"OTHER": {"from_env": "OTHER", "hosts": ["other.test"]}}
    async with world.probe("api.test", "api.test:8443", "other.test", "wild.test", secrets=secrets) as probe:
        for url in ("https://other.test/", "https://wild.test/", "https://api.test:8443/"):
            assert await probe.value(f"get('{url}', {BEARER})") == "hello"
        assert await probe.value("shake({ host: 'wild.test' })") == "test CA"
        assert await probe.value("shake({ host: 'api.test' })") == "dshgate sandbox authority"
    assert authorizations(world) == [f"Bearer {STAND_IN}"] * 3


async def test_in_the_clear_it_goes_only_to_a_loopback_literal(world):
    hosts = ("api.test", "127.0.0.1:4180", "local.test:4180")
    async with world.probe(*hosts, secrets=secret(*hosts)) as probe:
        for host in hosts:
            assert await probe.value(f"get('http://{host}/', {BEARER})") == "hello"
    assert authorizations(world) == [f"Bearer {STAND_IN}", f"Bearer {VALUE}", f"Bearer {STAND_IN}"]


@pytest.mark.parametrize(
    ("port", "served", "other"), [(4180, "127.0.0.1", "[::1]"), (4182, "[::1]", "127.0.0.1")]
)
async def test_a_secret_for_one_loopback_address_is_not_for_the_other(world, port, served, other):
    for granted in ("localhost", served):
        for host in (served, "localhost", other):
            async with world.probe(f"{granted}:{port}", secrets=secret(f"{host}:{port}")) as probe:
                assert await probe.value(f"get('http://{granted}:{port}/', {BEARER})") == "hello"
    assert authorizations(world) == [f"Bearer {VALUE}", f"Bearer {VALUE}", f"Bearer {STAND_IN}"] * 2


@pytest.mark.parametrize(("host", "egress"), [("impostor.test", {}), ("api.test", {"ca_file": None})])
async def test_it_is_not_sent_to_a_server_that_fails_verification(world, host, egress):
    async with world.probe(host, secrets=secret(host), egress=egress) as probe:
        assert "its certificate fails" in await probe.refused(f"get('https://{host}/', {BEARER})")
    assert world.requests == []


async def test_the_host_inside_tls_is_the_dialled_name(world):
    fronted = """new Promise(done => require('https').get(
        { host: 'api.test', servername: 'api.test',
          headers: { host: '%s', authorization: process.env.TOKEN } },
        reply => done(reply.resume().statusCode)).on('error', () => done('failed')))"""
    async with world.probe("api.test", "other.test", secrets=secret("api.test")) as probe:
        assert await probe.value(fronted % "api.test") == 200
        assert "its Host is other.test" in await probe.refused(fronted % "other.test")
    assert world.hosts_served() == ["api.test"]


@pytest.mark.parametrize(
    ("place", "filled"), [({}, "authorization"), ({"header": "X-Key"}, "x-key"), ({"query": "key"}, "key")]
)
async def test_it_is_filled_in_at_its_named_place_alone(world, place, filled):
    everywhere = """(t => get(`https://api.test/echo/${t}?key=${t}&q=${t}`,
        { method: 'POST', body: t, headers: { authorization: t, 'x-key': t, 'x-note': t } })
    )(process.env.TOKEN)"""
    async with world.probe("api.test", secrets=secret("api.test", **place)) as probe:
        echoed = await seen_inside(probe, everywhere)
    [seen] = world.requests
    key = quote(VALUE, safe="") if filled == "key" else STAND_IN
    assert (seen["path"], seen["body"]) == (f"/echo/{STAND_IN}?key={key}&q={STAND_IN}", STAND_IN)
    for name in ("authorization", "x-key", "x-note"):
        assert seen["headers"][name] == (VALUE if name == filled else STAND_IN)
    assert STARS in echoed
    assert VALUE[4:-4] not in echoed


@pytest.mark.parametrize("login", ["u:%s", "us:%s", "use:%s", "%s:x"])
async def test_basic_credentials_are_filled_in_and_scrubbed(world, login):
    basic = f"{{ headers: {{ authorization: 'Basic ' + btoa('{login % STAND_IN}') }} }}"
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        echoed = json.loads(await seen_inside(probe, f"get('https://api.test/echo', {basic})"))
    assert authorizations(world) == ["Basic " + base64.b64encode((login % VALUE).encode()).decode()]
    assert echoed["headers"]["authorization"].rstrip("*=") == "Basic "


async def test_a_request_cannot_ask_for_it_without_end(world):
    repeated = "get('https://api.test/', { headers: { authorization: process.env.TOKEN.repeat(%d) } })"
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        assert await probe.value(repeated % 2) == "hello"
        assert "more than 8 times" in await probe.refused(repeated % 9)
    assert authorizations(world) == [VALUE * 2]


async def test_a_redirect_that_repeats_the_query_can_be_followed(world):
    async with world.probe("api.test", "other.test", secrets=secret("api.test", query="key")) as probe:
        for host in ("api.test", "other.test"):
            moved = f"get('https://api.test/redirect?https://{host}/?a&key={STAND_IN}')"
            assert await probe.value(moved) == "hello"
    followed = [seen["path"] for seen in world.requests[1::2]]
    assert followed == [f"/?a&key={quote(VALUE, safe='')}", f"/?a&key={STAND_IN}"]


async def test_a_client_that_finishes_after_its_request_gets_the_reply(world):
    ask = repr(f"GET /events HTTP/1.1\r\nHost: localhost\r\nAuthorization: {STAND_IN}\r\n\r\n")
    async with world.probe("127.0.0.1:4180", secrets=secret("127.0.0.1:4180")) as probe:
        heard = await probe.run(f"""
            const heard = talk('127.0.0.1', 4180, {ask})
            await sleep(100); await get('http://127.0.0.1:4180/release')
            return heard""")
    assert "data: second" in heard
    assert VALUE in authorizations(world)


async def test_a_sandbox_starts_afresh_with_a_new_authority_after_a_week(world, monkeypatch):
    count = f"[await get('https://api.test/', {BEARER}), globalThis.calls = (globalThis.calls ?? 0) + 1]"
    trusted = []
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        for days, calls in ((0, 1), (6.9, 2), (7.1, 1), (7.5, 2)):
            later = SimpleNamespace(time=lambda days=days: time.time() + days * 86400)
            monkeypatch.setattr("dshgate.gateway.egress.client.time", later)
            assert await probe.value(count) == ["hello", calls]
            trusted.append(
                await probe.value("require('fs').readFileSync(process.env.NODE_EXTRA_CA_CERTS, 'utf8')")
            )
    assert trusted[0] == trusted[1] != trusted[2] == trusted[3]


async def test_an_ageing_authority_is_replaced_with_no_call_and_never_during_one(world, monkeypatch):
    monkeypatch.setattr(supervisor, "RENEWAL_POLL", 0.01)
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        await probe.value("0")
        (plugin,) = probe.gateway.plugins.values()
        first = plugin.pid
        slow = asyncio.create_task(probe.value("new Promise(done => setTimeout(done, 300, 'whole'))"))
        await asyncio.sleep(0)
        plugin._sandbox.link.expiry = time.time() + 3600
        assert await slow == "whole"
        async with asyncio.timeout(30):
            while plugin.pid in (first, None):
                await asyncio.sleep(0.01)
        assert await probe.value(f"get('https://api.test/', {BEARER})") == "hello"


async def test_the_certificates_that_a_sandbox_sees_last_a_week(world):
    periods = """new Promise((done, fail) => {
        const socket = tls.connect({ host: 'api.test', port: 443 }, () => {
          const own = socket.getPeerCertificate(true)
          done([own, own.issuerCertificate].map(one => [one.valid_from, one.valid_to].map(Date.parse)))
          socket.destroy()
        }).on('error', fail)
    })"""
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        server, authority = await probe.value(periods)
    for since, until in (server, authority):
        assert time.time() - 7200 < since / 1000 < time.time() < until / 1000 <= time.time() + 7 * 86400


async def test_a_request_to_renegotiate_is_answered_and_not_queued(world):
    """Each one makes an alert, which would otherwise pile up in the egress process."""
    ask = """new Promise(done => {
        const socket = tls.connect({ host: 'api.test', port: 443, maxVersion: 'TLSv1.2' }, () => %s)
        socket.on('data', data => done(String(data))).on('error', error => done(error.code))
        setTimeout(done, 20000, 'no answer')
    })"""
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        assert "200 OK" in await probe.value(ask % r"socket.write('GET / HTTP/1.0\r\n\r\n')")
        assert "NO_RENEGOTIATION" in await probe.value(ask % "setImmediate(() => socket.renegotiate({}))")


async def test_echoes_are_scrubbed_from_headers_chunks_and_compressed_replies(world):
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        for expression in (
            f"fetch('https://api.test/echo', {BEARER}).then(reply => reply.headers.get('x-echo'))",
            f"get('https://api.test/dribble', {BEARER})",
            f"get('https://api.test/packed?gzip', {BEARER}).then(text => text.slice(0, -(2 ** 20)))",
        ):
            assert await seen_inside(probe, expression) == f"Bearer {STARS}"
        assert "cannot be searched" in await probe.refused(f"get('https://api.test/packed?br', {BEARER})")
    assert {seen["headers"]["accept-encoding"] for seen in world.requests} == {"identity"}


async def test_a_websocket_is_filled_in_and_scrubbed(world):
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        socket = f"new WebSocket('wss://api.test/socket', {BEARER})"
        assert await seen_inside(probe, f"exchange({socket}, 'hi ')") == f"hi Bearer {STARS}"
    assert authorizations(world) == [f"Bearer {VALUE}"]
    assert "sec-websocket-extensions" not in world.requests[0]["headers"]


async def test_a_streaming_reply_stays_streaming(world):
    async with world.probe("api.test", secrets=secret("api.test"), egress={"proxy": PROXY}) as probe:
        events = await probe.run(f"""
            const events = []
            for await (const chunk of (await fetch('https://api.test/events', {BEARER})).body) {{
              events.push(Buffer.from(chunk).toString())
              await get('https://api.test/release')
            }}
            return events""")
    assert events == ["data: first\n\n", "data: second\n\n"]


def test_a_revealed_secret_is_flagged_and_kept_out_of_results_errors_and_logs(world):
    world.grant(secrets={"TOKEN": {"from_env": "TOKEN", "reveal": True}})
    value, env = VALUE[4:-4].upper(), {"TOKEN": VALUE[4:-4].upper()}
    tell = "const t = process.env.TOKEN; console.log(t); await attempt(get(`http://${t}.api.test/`));"
    told = world.site.call("js", {"code": tell + "return [t, [...t].reverse().join('')]"}, env=env)
    assert json.loads(told["text"])["value"] == ["[secret TOKEN]", value[::-1]]
    thrown = world.site.call("js", {"code": tell + "throw new Error(t)"}, env=env)
    assert "[secret TOKEN]" in thrown["text"]
    assert value.lower() not in json.dumps(thrown).lower()
    assert b"[secret TOKEN]" in written(world)
    assert value.lower().encode() not in written(world).lower()
    checked = world.site.run("check", env=env)
    assert "TOKEN is revealed" in checked.stdout + checked.stderr


@pytest.mark.parametrize("host", ["public", "api.test"])
def test_a_secret_for_any_host_is_flagged(world, host):
    world.grant(host, secrets=secret(host))
    checked = world.site.run("check", env={"TOKEN": VALUE}, status=0)
    assert ("TOKEN is filled in for any public host" in checked.stdout + checked.stderr) == (host == "public")


async def test_a_missing_secret_stops_the_plugin_by_name(world, monkeypatch):
    monkeypatch.delenv("TOKEN")
    async with world.probe("api.test", secrets=secret("api.test")) as probe:
        result = await probe.call("return 1")
    assert (result.status, "the secret TOKEN is missing" in result.text) == (4, True)


async def test_a_secret_file_must_be_private(world, tmp_path):
    file = tmp_path / "令牌 file"
    file.write_bytes(b"\xef\xbb\xbf" + VALUE.encode() + b"\r\n")
    secrets = {"TOKEN": {"from_file": file, "hosts": ["api.test"]}}
    for mode in (0o604, 0o640):
        file.chmod(mode)
        async with world.probe("api.test", secrets=secrets) as probe:
            assert "others can read" in (await probe.call("return 1")).text
    file.chmod(0o600)
    async with world.probe("api.test", secrets=secrets) as probe:
        await probe.value(f"get('https://api.test/', {BEARER})")
    assert authorizations(world) == [f"Bearer {VALUE}"]


async def test_a_secret_may_be_a_systemd_credential(world, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(VALUE)
    (tmp_path / "token").chmod(0o440)
    secrets = {"TOKEN": {"from_file": "$CREDENTIALS_DIRECTORY/token", "hosts": ["api.test"]}}
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    async with world.probe("api.test", secrets=secrets) as probe:
        assert "$CREDENTIALS_DIRECTORY is not set" in (await probe.call("return 1")).text
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    async with world.probe("api.test", secrets=secrets) as probe:
        await probe.value(f"get('https://api.test/', {BEARER})")
    assert authorizations(world) == [f"Bearer {VALUE}"]


def holders(needles):
    """For each process of this test but egress, the needles that its writable memory holds."""
    found = {}
    for pid in descendants(os.getpid()):
        try:
            if b"egress.server" in Path(f"/proc/{pid}/cmdline").read_bytes():
                continue
            name = Path(os.readlink(f"/proc/{pid}/exe")).name
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                for region in Path(f"/proc/{pid}/maps").read_text().splitlines():
                    start, end = (int(bound, 16) for bound in region.split()[0].split("-"))
                    if region.split()[1].startswith("rw") and end - start < 2**28:
                        data = os.pread(memory.fileno(), end - start, start)
                        found.setdefault(name, set()).update(n for n in needles if n.encode() in data)
        except OSError:
            continue  # it has ended, or is the jail's own first process, which only root may read
    return found


@pytest.mark.parametrize("reveal", [False, True])
async def test_git_clones_with_a_token_that_is_never_in_the_sandbox(world, reveal):
    origin = world.folder / f"origin-{reveal}"
    origin.mkdir()
    (origin / "readme").write_text("cloned")
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@test commit -qm first"):
        subprocess.run(["git", *command.split()], cwd=origin, check=True)
    credential = base64.b64encode(f"git:{VALUE}".encode()).decode()
    needles, scans = (VALUE, credential, STAND_IN), []
    world.git_login, world.during_git = f"Basic {credential}", lambda: scans.append(holders(needles))
    async with world.probe("api.test", exec=["git"], secrets=secret("api.test", reveal=reveal)) as probe:
        cloned = await probe.run(f"""
            const url = `https://git:${{encodeURIComponent(process.env.TOKEN)}}@api.test/git/{origin.name}`
            return await run('git', 'clone', url, '/tmp/copy')
              || require('fs').readFileSync('/tmp/copy/readme', 'utf8')""")
        scans.append(holders(needles))
    assert cloned == "cloned"
    transport = next(found for name, found in scans[0].items() if name.startswith("git-remote-http"))
    if reveal:  # the scan does find what is there
        assert VALUE in transport & scans[-1]["node"]
    else:
        assert STAND_IN in transport & scans[-1]["node"]
        assert set().union(*(found for scan in scans for found in scan.values())) == {STAND_IN}
        assert VALUE.encode() not in written(world)
