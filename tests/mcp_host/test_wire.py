"""`dshgate serve` byte by byte: what the official client would never send, and how the process ends."""

import json
import os
import select
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

from dshgate.gateway.hosts.mcp.protocol import HANDSHAKE_VERSIONS, META
from dshgate.gateway.hosts.mcp.stdio import MAX_LINE_BYTES
from tests.support.site import COMMAND, eventually

NOISY = """
console.log('noise'); console.error('noise')
let runs = 0
tool('echo', args => (console.log('noise'), args.text))
tool('send', () => ++runs)
tool('wait', async args => (fs.writeFileSync(`started-${args.ms}`, ''), await sleep(args.ms), 'waited'))
"""
STATELESS = {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": {"elicitation": {}}}


def request(request_id, method, **params):
    return (
        json.dumps({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}).encode() + b"\n"
    )


def call(request_id, name, arguments, **more):
    return request(request_id, "tools/call", name=name, arguments=arguments, **more)


def replies(data):
    return [json.loads(line) for line in data.splitlines()]


def text_of(reply):
    return reply["result"]["content"][0]["text"]


@contextmanager
def serving(site, stdin=subprocess.PIPE, stdout=subprocess.PIPE):
    options = {"cwd": site.folder, "env": site.environment(), "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "serve"], stdin=stdin, stdout=stdout, **options) as server:
        try:
            yield server
        finally:
            server.kill()


def exchange(site, data):
    with serving(site) as server:
        output, errors = server.communicate(data)
    assert server.returncode == 0 and b"Traceback" not in errors, errors
    return replies(output)


def ask(server, line):
    server.stdin.write(line)
    server.stdin.flush()
    return json.loads(server.stdout.readline())


@pytest.fixture
def kit(site):
    tools = {"*": "allow", "send": "ask"}
    site.deploy({"kit": site.plugin("kit", NOISY, tools=tools, files={"write": ["./workspace"]})})
    return site


@pytest.fixture
def empty(site):
    site.deploy({})
    return site


def test_each_known_version_is_agreed_and_others_get_an_offer(empty):
    wanted = [*HANDSHAKE_VERSIONS, "1999-01-01"]
    lines = [request(n, "initialize", protocolVersion=version) for n, version in enumerate(wanted)]
    lines.append(request("new", "tools/list", _meta={META + "protocolVersion": "2099-01-01"}))
    answers = {reply["id"]: reply for reply in exchange(empty, b"".join(lines))}
    assert [answers[n]["result"]["protocolVersion"] for n in range(5)] == [*HANDSHAKE_VERSIONS, "2025-11-25"]
    assert answers["new"]["error"]["code"] == -32022
    assert "2026-07-28" in answers["new"]["error"]["data"]["supported"]


def test_ambiguous_or_unknown_requests_are_refused_and_the_next_is_served(empty):
    status = call(1, "dshgate_status", {})
    cases = [
        (b"not json\n", -32700),
        (b"\xff\n", -32700),
        (status.replace(b'"name"', b'"name": "other", "name"'), -32700),
        (status.replace(b"{}", b'{"n": NaN}'), -32700),
        (b"[" * 100_000 + b"\n", -32700),
        (b"[" + status.strip() + b"]\n", -32600),
        (status.replace(b'"method"', b'"Method"'), -32600),
        (status.replace(b"2.0", b"1.0"), -32600),
        (request(True, "ping"), -32600),
        (request(None, "ping"), -32600),
        (request(1, "ping", padding="x" * MAX_LINE_BYTES), -32600),
        (request(1, "Tools/Call"), -32601),
        (call(1, "dshgate_status", [1]), -32602),
        (call(1, 7, {}), -32602),
    ]
    with serving(empty) as server:
        assert [ask(server, line)["error"]["code"] for line, _ in cases] == [code for _, code in cases]
        unanswered = status.replace(b'"id": 1, ', b"") + b'\r\n{"jsonrpc": "2.0", "id": 5, "result": {}}\n'
        for odd_id in (2**80, "\ud800", ""):
            line = b"\xef\xbb\xbf" + request(odd_id, "ping").replace(b"\n", b"\r\n")
            assert ask(server, unanswered + line) == {"jsonrpc": "2.0", "id": odd_id, "result": {}}
        assert ask(server, status)["result"]["isError"] is False


def test_boolean_schemas_are_spelt_as_objects(site):
    body = "tool('odd', () => 1, { type: 'object', properties: { any: true, none: false } })"
    site.deploy({"odd": site.plugin("odd", body)})
    [reply] = exchange(site, request(1, "tools/list"))
    assert reply["result"]["tools"][0]["inputSchema"]["properties"] == {"any": {}, "none": {"not": {}}}


def test_files_work_and_all_that_was_asked_is_answered_on_a_clean_stdout(kit):
    lines = [call("slow", "wait", {"ms": 300}), *(call(n, "echo", {"text": str(n)}) for n in range(1000))]
    (kit.root / "in").write_bytes(b"".join(lines).rstrip())
    with (
        open(kit.root / "in") as stdin,
        open(kit.root / "out", "w") as stdout,
        serving(kit, stdin, stdout) as server,
    ):
        assert server.wait() == 0
    answers = {reply["id"]: text_of(reply) for reply in replies((kit.root / "out").read_bytes())}
    assert answers == {"slow": "waited"} | {n: str(n) for n in range(1000)}


def test_one_socket_serves_as_both_ends(kit):
    ours, theirs = socket.socketpair()
    with ours, serving(kit, theirs, theirs) as server:
        theirs.close()
        ours.sendall(call(1, "echo", {"text": "é" * 400_000}))
        ours.shutdown(socket.SHUT_WR)
        assert text_of(json.loads(ours.makefile("rb").read())) == "é" * 400_000
        assert server.wait() == 0


def test_a_host_that_does_not_read_is_held_back_and_loses_nothing(empty):
    with serving(empty) as server:
        ask(server, request(0, "ping"))
        os.set_blocking(stdin := server.stdin.fileno(), False)
        sent = 0
        while select.select([], [stdin], [], 2)[1]:
            with suppress(BlockingIOError):
                os.write(stdin, request(f"{sent:03000}", "ping"))  # under PIPE_BUF, so whole or not at all
                sent += 1
            assert sent < 5000, "the server reads on while its answers pile up"
        assert len(replies(server.communicate()[0])) == sent


def test_sigterm_answers_every_request_and_exits_cleanly(kit):
    with serving(kit) as server:
        server.stdin.write(call("short", "wait", {"ms": 500}) + call("long", "wait", {"ms": 50_000}))
        assert ask(server, call("long", "echo", {}))["error"]["code"] == -32600  # its id is in use
        eventually((kit.workspace / "started-50000").exists)
        server.send_signal(signal.SIGTERM)
        short, long = replies(server.stdout.read())
        assert server.wait() == 0
    assert text_of(short) == "waited" and (long["id"], long["error"]["code"]) == ("long", -32603)


def test_it_ends_when_the_host_stops_listening_or_never_speaks(empty):
    with serving(empty) as server:
        server.stdout.close()
        server.stdin.write(request(1, "ping"))
        server.stdin.flush()
        assert server.wait() == 0
    with serving(empty, subprocess.DEVNULL) as server:
        assert server.wait() == 0


def test_a_bad_policy_is_reported_on_stderr_alone(site):
    site.policy.write_text("version: 1\nplugin: {}\n")
    done = site.run("serve", status=2)
    assert done.stdout == "" and "plugin" in done.stderr


def test_an_open_question_is_declined_when_stdin_ends(kit):
    hello = request(0, "initialize", protocolVersion="2025-06-18", capabilities={"elicitation": {}})
    with serving(kit) as server:
        ask(server, hello)
        assert ask(server, call(1, "send", {}))["method"] == "elicitation/create"
        [refusal] = replies(server.communicate()[0])
    assert refusal["result"]["isError"] and server.returncode == 0


def test_a_stateless_approval_serves_one_call_once(kit):
    def send(server, arguments, state=None):
        accepted = {"requestState": state, "inputResponses": {"approval": {"action": "accept"}}}
        return ask(server, call(1, "send", arguments, _meta=STATELESS, **accepted if state else {}))

    with serving(kit) as server:
        state = send(server, {"to": "ann"})["result"]["requestState"]
        assert "error" in send(server, {"to": "ann"}, "guessed")
        assert "error" in send(server, {"to": "eve"}, state)
        assert text_of(send(server, {"to": "ann"}, state)) == "1"
        assert "error" in send(server, {"to": "ann"}, state)
