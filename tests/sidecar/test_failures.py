"""What a caller learns about why a tool failed."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.egress.servers import make_certificate

THROWN = {
    "new Error('a', { cause: new Error('b', { cause: 'c' }) })": "a: b: c",
    "new Error('a, since b', { cause: new Error('b') })": "a, since b",
    "Object.freeze(new Error('a', { cause: new AggregateError([new Error('b')]) }))": "a: b",
    "new DOMException('a', { name: 'AbortError', cause: new Error('b') })": "a: b",
    "new Error('a', { cause: { status: 500 } })": "a",
    "(error => (error.cause = error))(new Error('a'))": "a",
    "'a'": "a",
}
FETCHING = """
    tool('throws', async ({ url }) => (await fetch(url)).text())
    tool('catches', ({ url }) => fetch(url).then(reply => reply.text(), error => error.message))"""


class Greeter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"hi")


@pytest.fixture
def private_server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Greeter) as server:
        server.ca_file, context = make_certificate(tmp_path, ["127.0.0.1"])
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_an_error_carries_its_causes(car):
    car.load_body(f"const errors = [{', '.join(THROWN)}]\ntool('fail', ({{ n }}) => {{ throw errors[n] }})")
    for n, expected in [*enumerate(THROWN.values())] * 2:
        assert car.failure("fail", n=n) == f"Error: {expected}"


def test_hooks_still_see_the_code_of_an_error_with_a_cause(car):
    car.load_body("""
        const { HarnessError } = require('@deepseek-ai/dsh-llm')
        let seen
        ctx.on('tools/result', (_, result) => { seen ??= result.error.info.code })
        tool('fail', () => { throw new HarnessError('a', 'MINE', { cause: new Error('b') }) })
        tool('seen', () => seen)""")
    assert (car.failure("fail"), car.text("seen")) == ("Error: a: b", "MINE")


def test_a_failure_to_load_carries_its_cause(car):
    with pytest.raises(car.Error, match="a: b"):
        car.load_body("throw new Error('a', { cause: new Error('b') })")


def test_an_untrusted_certificate_points_to_ca_file(site, private_server):
    address = f"127.0.0.1:{private_server.server_port}"
    plugins = {"client": site.plugin("client", FETCHING, network=[address])}
    arguments = {"url": f"https://{address}/"}
    site.deploy(plugins)
    thrown, caught = (str(site.call(name, arguments)) for name in ("throws", "catches"))
    assert "fetch failed: unable to verify the first certificate" in thrown
    for text in (thrown, caught):
        assert "the certificate of 127.0.0.1 is not trusted" in text
        assert "`egress.ca_file`" in text
    site.write_policy(plugins, egress={"ca_file": private_server.ca_file})
    assert site.call("throws", arguments)["text"] == "hi"
