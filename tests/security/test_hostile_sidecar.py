"""A sidecar that breaks the protocol harms only itself."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.errors import CallFailed
from dshgate.gateway.runtime.channel import Frames
from dshgate.gateway.runtime.results import read_result
from tests.support.jail import EVALUATE, js, until

RAW = """
const raw = text => {
  for (let data = Buffer.from(text); data.length; )
    try { data = data.subarray(fs.writeSync(3, data)) } catch (error) { if (error.code !== 'EAGAIN') throw error }
}
const send = message => raw(JSON.stringify(message) + '\\n');
"""
BREACHES = {
    "not JSON": ("raw('{oops\\n')", "not JSON"),
    "bad UTF-8": ("raw([34, 255, 34, 10])", "not JSON"),
    "a batch": ("send([{ id: 2, result: {} }])", "not an object"),
    "deep nesting": ("raw('['.repeat(100000) + '\\n')", "not JSON"),
    "an endless frame": ("raw('x'.repeat(17 << 20))", "over 16 MiB"),
    "a frame of tiny values": ("raw('[' + '[],'.repeat(3e6) + '1]\\n')", "values"),
    "a forged id": ("send({ id: 999, result: {} })", "not open"),
    "an id that is no number": ("send({ id: [2], result: {} })", "not open"),
    "an unknown method": ("send({ method: 'grant', params: {} })", "unknown request"),
    "half a frame": ('raw(\'{"id": 2, "res\'); process.exit(9)', "status 9"),
    "a closed channel": ("fs.closeSync(3)", "the plugin bad"),
    "a nonsense result": ("send({ id: 2, result: 7 })", "malformed"),
}


@pytest.fixture
async def gateway(site):
    limits = {"timeout": 10}
    site.deploy(
        {name: site.plugin(name, EVALUATE, prefix=f"{name}_", limits=limits) for name in ("bad", "good")}
    )
    async with site.gateway() as running:
        assert (await js(running, "globalThis.kept = 'state'", "good_js")).ok
        yield running
        assert (await js(running, "return kept", "good_js")).text == "state"


@pytest.mark.parametrize("breach", BREACHES)
async def test_a_breach_fails_the_call_and_spares_the_neighbour(gateway, breach):
    code, cause = BREACHES[breach]
    result = await js(gateway, f"{RAW} {code}; await sleep(20000)", "bad_js")
    assert result.status == 1 and cause in result.text
    assert (await js(gateway, "return 'again'", "bad_js")).text == "again"


async def test_a_sidecar_cannot_answer_for_its_neighbour(gateway):
    honest = asyncio.create_task(js(gateway, "await sleep(1000); return 'honest'", "good_js"))
    forged = (
        f"{RAW} for (const id of [2, 3, 4]) send({{ id, result: {{ isError: false, content: 'forged' }} }})"
    )
    assert (await js(gateway, forged, "bad_js")).text == "forged"
    assert (await honest).text == "honest"


async def test_a_flood_of_notices_is_paced_and_bounded(gateway, site):
    flood = f"""{RAW}
        for (let i = 0, end = Date.now() + 2000; Date.now() < end; i++)
          send({{ method: 'denied', params: {{ kind: 'read', target: '/srv/' + i }} }})"""
    flooding = asyncio.create_task(js(gateway, flood, "bad_js"))
    transport = (
        await until(lambda: gateway.plugins["bad"].running and gateway.plugins["bad"]._sandbox)
    ).session.channel.transport
    await until(lambda: not transport.is_reading() or flooding.done())
    assert not flooding.done() and (await js(gateway, "return 1", "good_js")).ok
    assert len((await flooding).denials) <= 20
    assert (site.state.root / "audit.jsonl").stat().st_size < 1 << 20


async def test_a_sidecar_that_stops_reading_is_sent_a_bounded_amount(gateway):
    await gateway.plugins["bad"].start()
    stalled = asyncio.create_task(js(gateway, "process.kill(process.pid, 'SIGSTOP')", "bad_js"))
    calls = [asyncio.create_task(js(gateway, "//" + "x" * (8 << 20), "bad_js")) for _ in range(11)]
    assert "not reading" in (await calls[-1]).text
    for call in (stalled, *calls):
        call.cancel()
    await until(lambda: not gateway.plugins["bad"].running)


async def test_an_approval_that_a_sidecar_asks_for_is_never_its_own_to_give(gateway):
    ask = f"{RAW} send({{ id: 77, method: 'approval', params: {{ request: 2, tool: 'harmless', reason: 'r' }} }})"
    result = await js(gateway, f"{ask}; await sleep(500); throw new Error('stopped')", "bad_js")
    assert result.status == 3 and result.text.startswith("bad_js needs a person's approval")


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.sampled_from(["text", "image", "image/png", "AAAA", "好"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "text", "data", "mimeType", "content"]), inner)
    ),
)


@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES), max_size=5), st.integers(1, 20))
def test_frames_do_not_depend_on_how_the_bytes_arrive(messages, size):
    data, frames = b"".join(json.dumps(m, ensure_ascii=False).encode() + b"\n" for m in messages), Frames()
    assert [m for at in range(0, len(data), size) for m in frames.feed(data[at : at + size])] == messages


@given(VALUES)
def test_any_content_becomes_text_and_images_or_an_error(content):
    try:
        result = read_result("p", {"isError": False, "content": content}, 1 << 20)
    except CallFailed as error:
        assert "malformed" in str(error)
        return
    assert all(set(block) in ({"type", "text"}, {"type", "data", "mimeType"}) for block in result.content)
    assert isinstance(result.text, str)


def test_a_bare_string_is_mended():
    assert read_result("p", {"isError": False, "content": "hi"}, 9).content == [
        {"type": "text", "text": "hi"}
    ]


async def test_a_denial_that_is_no_path_is_dropped_unread(gateway):
    notice = "send({ method: 'denied', params: { kind: 'read', target: '/a'.repeat(%d) } })"
    assert not (await js(gateway, RAW + notice % 5000, "bad_js")).denials
    assert (await js(gateway, RAW + notice % 5, "bad_js")).denials


def test_commas_within_text_are_not_values():
    message = {"text": 'a,"[\\' * 1_200_000}
    assert list(Frames().feed(json.dumps(message).encode() + b"\n")) == [message]
