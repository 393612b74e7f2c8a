"""A plugin reaches the hosts and ports that it is granted, and no others."""

import pytest
import yaml

from tests.egress import world as fixtures
from tests.egress.world import ELSEWHERE, FAKE, LINK_LOCAL, OWN, PRIVATE, PROXY, PUBLIC

internet, world = fixtures.internet, fixtures.world


def request(host, path="/", more=""):
    return repr(f"GET {path} HTTP/1.1\r\nHost: {host}\r\n{more}\r\n")


@pytest.mark.parametrize("network", [{}, {"network": None}, {"network": []}])
def test_no_grant_means_no_network(world, network):
    world.site.write_policy({"probe": world.entry | network})
    urls = ["http://api.test/", f"http://{PUBLIC}/", "http://127.0.0.1:4180/"]
    result = world.site.call("js", {"code": f"await Promise.any({urls}.map(url => get(url)))"})
    assert result["status"] == 1
    assert {d["target"] for d in result["denials"]} == {"api.test:80", f"{PUBLIC}:80", "127.0.0.1:4180"}
    assert (world.connections, world.queries) == ([], [])


@pytest.mark.parametrize(
    "url", ["https://api.test:8443/", "http://api.test:8080/", f"http://{PUBLIC}/", "http://localhost:4180/"]
)
async def test_the_grant_that_a_refusal_names_cures_it(world, url):
    async with world.probe() as probe:
        [denial] = await probe.refusals(f"get('{url}')")
    async with world.probe(*yaml.safe_load(denial.grant)["plugins"]["probe"]["network"]) as probe:
        assert await probe.value(f"get('{url}')") == "hello"


async def test_a_grant_is_one_host_and_its_ports(world):
    async with world.probe("api.test", "other.test:8080") as probe:
        for url in ("http://api.test/", "https://API.test./", "http://other.test:8080/"):
            assert await probe.value(f"get('{url}')") == "hello"
        world.forget()
        for target in ("api.test:8080", "other.test:80", "wild.test:80", f"{PUBLIC}:80", f"{ELSEWHERE}:80"):
            assert await probe.refused(f"get('http://{target}/')") == target
    assert world.connections == []


async def test_a_wildcard_covers_whole_labels_beneath_it(world):
    async with world.probe("*.wild.test") as probe:
        assert await probe.value("get('https://a.wild.test/')") == "hello"
        for target in ("wild.test:80", "notwild.test:80", f"{PUBLIC}:80", "a.wild.test:8080"):
            assert await probe.refused(f"get('http://{target}/')") == target
    assert world.connections == [(PUBLIC, 443)]


async def test_public_is_any_public_host_and_nothing_nearer(world):
    world.zone["private.test"] = ["10.7.7.8"]  # on no interface, so that only its range tells
    async with world.probe("public", "public:4180") as probe:
        assert await probe.refused("get('http://private.test/')") == "10.7.7.8:80"
        for url in ("https://api.test/", "http://other.test/", f"http://{ELSEWHERE}/"):
            assert await probe.value(f"get('{url}')") == "hello"
        world.forget()
        for host in (PRIVATE, LINK_LOCAL, FAKE, "127.0.0.1:4180", "local.test:4180"):
            assert await probe.refused(f"get('http://{host}/')")
        for host in ("localhost:4180", "a.localhost:4180", f"[::ffff:{PRIVATE}]", "api.test:8080"):
            assert await probe.refused(f"get('http://{host}/')")
    assert world.connections == []


@pytest.mark.parametrize(("host", "grant"), [(OWN, OWN), ("own.test", OWN), ("own.test", "own.test")])
async def test_public_leaves_out_this_machines_own_addresses(world, host, grant):
    async with world.probe("public") as probe:
        assert await probe.refused(f"get('http://{host}/')") == f"{OWN}:80"
    assert world.connections == []
    async with world.probe("public", grant) as probe:
        assert await probe.value(f"get('http://{host}/')") == "hello"


async def test_no_query_for_another_name_leaves(world):
    async with world.probe("api.test", "missing.test") as probe:
        await probe.run("""
            const dns = require('dns').promises, direct = new dns.Resolver({ tries: 1 })
            direct.setServers(['10.7.7.53'])
            await Promise.allSettled([
              dns.lookup('stolen.other.test'), dns.resolveTxt('stolen.api.test'), dns.reverse('44.0.0.1'),
              direct.resolve4('stolen.wild.test'), get('http://other.test/'),
            ])""")
        assert world.queries == []
        assert await probe.value("get('http://api.test/')") == "hello"
        assert await probe.value("attempt(get('http://missing.test/'))") == "failed"
    assert {name for name, _ in world.queries} == {"api.test", "missing.test"}  # and no search domain


async def test_a_name_that_is_only_looked_up_is_reported(world):
    async with world.probe() as probe:
        looked_up = "require('dns').promises.resolveTxt('other.test')"
        assert await probe.refused(looked_up) == "other.test"


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("private.test:80", f"{PRIVATE}:80"),
        ("link.test:80", f"{LINK_LOCAL}:80"),
        ("local.test:4180", "127.0.0.1:4180"),
        ("mapped.test:80", f"{PRIVATE}:80"),
        ("mixed.test:80", f"{PRIVATE}:80"),
    ],
)
async def test_a_private_answer_needs_its_own_grant(world, name, address):
    async with world.probe(name, f"{PRIVATE}:81", "127.0.0.1:4181") as probe:
        assert await probe.refused(f"get('http://{name}/')") == address
    assert world.connections == []
    async with world.probe(name, address) as probe:
        assert await probe.value(f"get('http://{name}/')") == "hello"


async def test_the_answer_that_was_checked_is_the_one_dialled(world):
    class Rebinding(dict):
        def get(self, _):
            return [PUBLIC if len(world.queries) <= 2 else PRIVATE]  # the first lookup asks for A and AAAA

    world.zone = Rebinding()
    async with world.probe("api.test") as probe:
        assert await probe.value("get('http://api.test/')") == "hello"
    assert world.connections == [(PUBLIC, 80)]


async def test_a_fake_address_is_taken_as_an_answer_and_never_as_a_target(world):
    async with world.probe("fake.test") as probe:
        assert "fake_ip: [198.18.0.0/15]" in await probe.refused("get('http://fake.test/')")
    ranges = {"fake_ip": ["198.18.0.0/15", "169.254.0.0/16"]}
    async with world.probe("fake.test", "link.test", "public", egress=ranges) as probe:
        assert await probe.value("get('http://fake.test/')") == "hello"
        assert await probe.refused(f"get('http://{FAKE}/')") == f"{FAKE}:80"
        assert await probe.refused("get('http://link.test/')") == f"{LINK_LOCAL}:80"
    assert world.connections == [(FAKE, 80)]


async def test_a_loopback_grant_is_one_port(world):
    async with world.probe("127.0.0.1:4180", "[::1]:4182") as probe:
        for host in ("127.0.0.1:4180", "localhost:4180", "[::1]:4182"):
            assert await probe.value(f"get('http://{host}/')") == "hello"
        assert await probe.refused("get('http://127.0.0.1:4181/')") == "127.0.0.1:4181"
    assert ("127.0.0.1", 4181) not in world.connections


@pytest.mark.parametrize(
    ("key", "grant", "cause"),
    [
        ("network", "127.0.0.1", "needs its port"),
        ("network", "local.test:09876", "installer"),
        ("listen", "127.0.0.1:9876", "installer"),
    ],
)
def test_a_policy_cannot_grant_all_of_loopback_or_the_installer(world, key, grant, cause):
    world.site.write_policy({"probe": world.entry | {key: [grant]}})
    assert cause in world.site.run("check", status=2).stderr


async def test_the_tls_name_is_the_dialled_name(world):
    async with world.probe("api.test", "other.test", PUBLIC) as probe:
        assert await probe.value("shake({ host: 'api.test', servername: 'api.test' })") == "test CA"
        assert await probe.value("shake({ host: 'api.test' })") == "test CA"
        for host, name in (("api.test", "wild.test"), ("api.test", "other.test"), (PUBLIC, "wild.test")):
            refused = await probe.refused(f"shake({{ host: '{host}', servername: '{name}' }})")
            assert f"its TLS name is {name}" in refused
    assert world.tls_names == ["api.test", None]


async def test_a_long_hello_in_pieces_is_read_whole(world):
    in_pieces = """(() => {
        const raw = net.connect({ host: 'api.test', port: 443, noDelay: true })
        const socket = new (require('stream').Duplex)({ read() {}, async write(data, _, done) {
          for (let at = 0; at < data.length; at += 700) {
            raw.write(data.subarray(at, at + 700))
            await sleep(2)
          }
          done()
        } })
        raw.on('data', data => socket.push(data)).on('error', error => socket.destroy(error))
        return shake({ socket, servername: '%s', ALPNProtocols: Array(40).fill('x'.repeat(200)) })
    })()"""
    async with world.probe("api.test") as probe:
        assert await probe.value(in_pieces % "api.test") == "test CA"
        assert "its TLS name is other.test" in await probe.refused(in_pieces % "other.test")
    assert world.tls_names == ["api.test"]


async def test_the_tls_name_is_checked_after_starttls(world):
    upgrade = """(async () => {
        const socket = net.connect(25, 'api.test'), once = require('events').once
        await once(socket, 'data'); socket.write('STARTTLS\\r\\n'); await once(socket, 'data')
        return shake({ socket, servername: '%s' })
    })()"""
    async with world.probe("api.test:25") as probe:
        assert await probe.value(upgrade % "api.test") == "test CA"
        assert "its TLS name is other.test" in await probe.refused(upgrade % "other.test")
    assert world.tls_names == ["api.test"]


OURS, THEIRS = request("api.test"), request("other.test")
UPGRADE = request("api.test", more="Connection: Upgrade\r\nUpgrade: websocket\r\n")
BOTH_LENGTHS = request("api.test", more="Content-Length: 5\r\nTransfer-Encoding: chunked\r\n")
OTHER_HOSTS = {
    "first": THEIRS,
    "second": f"{OURS}, 50, {THEIRS}",
    "pipelined": f"{OURS} + {THEIRS}",
    "twice": request("api.test", more="Host: other.test\r\n"),
    "in-url": request("api.test", path="http://other.test/"),
    "after-declined-upgrade": f"{UPGRADE}, 50, {THEIRS}",
    "after-blank-line": f"'\\r\\n' + {THEIRS}",
    "after-pause": f"'GE', 1000, {THEIRS}.slice(2)",
    "no-version": repr("GET /\r\nHost: other.test\r\n\r\n"),
    "both-lengths": f"{BOTH_LENGTHS} + '0\\r\\n\\r\\n'",
    "tunnel": repr("CONNECT other.test:80 HTTP/1.1\r\nHost: api.test\r\n\r\n"),
}


@pytest.mark.parametrize("case", OTHER_HOSTS)
async def test_every_host_in_plain_http_is_the_dialled_name(world, case):
    async with world.probe("api.test", "other.test") as probe:
        refused = await probe.refused(f"talk('api.test', 80, {OTHER_HOSTS[case]}).then(() => 'failed')")
        assert refused.startswith("api.test:80 (")
        assert (await probe.value(f"talk('api.test', 80, {OURS} + {OURS})")).count("hello") == 2
    assert set(world.hosts_served()) == {"api.test"}
    assert not any("other.test" in seen["path"] for seen in world.requests)


async def test_an_upstream_proxy_carries_only_what_is_granted_and_never_loopback(world):
    async with world.probe("api.test", "api.test:25", "127.0.0.1:4180", egress={"proxy": PROXY}) as probe:
        for url in ("https://api.test/", "http://api.test/", "http://127.0.0.1:4180/"):
            assert await probe.value(f"get('{url}')") == "hello"
        assert await probe.value("talk('api.test', 25, 300)") == "220 ready\r\n"
        assert await probe.refused("get('https://other.test/')") == "other.test:443"
        assert "TLS name" in await probe.refused("shake({ host: 'api.test', servername: 'other.test' })")
        assert "pass" not in await probe.value("JSON.stringify(process.env)")
    assert world.tunnels == ["api.test:443", "api.test:80", "api.test:25", "api.test:443"]
    assert world.queries == []
    checked = world.site.run("check", status=0)
    assert "for that proxy to check" in checked.stdout + checked.stderr
    assert "pass%20word" not in checked.stdout + checked.stderr


async def test_connections_are_bounded_and_come_back(world):
    async with world.probe("api.test:25") as probe:
        opened = await probe.run("""
            globalThis.sockets = Array.from({ length: 300 }, () => net.connect(25, 'api.test'))
            const greeted = sockets.map(socket =>
              new Promise(done => socket.on('data', done).on('error', () => done())))
            return (await Promise.all(greeted)).filter(Boolean).length""")
        assert opened == 256
        again = """
            sockets.forEach(socket => socket.destroy())
            while (await talk('api.test', 25) === 'failed') await sleep(20)"""
        await probe.run(again)
