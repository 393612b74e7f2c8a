"""HA calls a plugin's tool, from the bundle to the sandbox and back."""

import base64
import os
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.hologram.kernel import Refusal
from tests.hologram.support import ECHO, GATE, failure, running
from tests.support.site import REPOSITORY, eventually

FIRST_PARTY = REPOSITORY / "tests/npm/firstparty/node_modules/@deepseek-ai"
BOTH_GENERATIONS = pytest.mark.parametrize("generation", [3, 2])


@BOTH_GENERATIONS
def test_unmodified_npm_plugins_give_their_true_results(site, generation):
    granted, beside = site.workspace / "a.txt", site.workspace / "b.txt"
    granted.write_text("alpha\nbeta\n")
    beside.write_text("not for the plugin")
    fs = {"source": FIRST_PARTY / "dsh-tool-fs", "tools": {"read": "allow"}, "files": {"read": [granted]}}
    todo = {"source": FIRST_PARTY / "dsh-tool-todo", "tools": {"*": "allow"}}
    site.deploy({"fs": fs, "todo": todo | {"config": {"allowParallelInProgress": False}}})
    with running(site, generation=generation) as ha:
        assert {name for name in ha.tools if name.startswith("dsh_")} == {"dsh_read", "dsh_todo_write"}
        assert "1: alpha\n2: beta\n" in ha.run_tool("dsh_read", {"file_path": "a.txt"})

        refused = failure(ha.invoke("dsh_read", {"file_path": "b.txt"}))
        assert "not for the plugin" not in refused
        assert f"dshgate denied read {beside}" in refused and "plugins:\n  fs:" in refused

        todos = {"todos": [{"content": "ship", "status": "pending"}]}
        assert (
            ha.run_tool("dsh_todo_write", todos)
            == "Updated todo list: 1 pending, 0 in progress, 0 completed."
        )


def test_tools_come_from_the_lock_with_no_sidecar_and_no_stage(site):
    tools = {"echo": {"timeout": "90s"}, "slow": {"timeout": "2h"}, "plain": "allow", "secret": "deny"}
    body = ECHO + "; for (const name of ['slow', 'plain', 'secret']) tool(name, () => name)"
    site.deploy({"p": site.plugin("p", body, tools=tools)})
    with running(site) as ha:
        timeouts = {name: tool["timeout"] for name, tool in ha.tools.items() if name.startswith("dsh_")}
        assert timeouts == {"dsh_echo": "95s", "dsh_slow": "600s", "dsh_plain": "60s"}
        assert ha.tools["dsh_echo"]["parameters"]["properties"] == {"text": {"type": "string"}}
        assert ha.stages == []

        def sidecars():
            names = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in ha.process.descendants()]
            return [name for name in names if name.startswith(b"/dshgate/bin/node")]

        assert not sidecars()
        assert "no tool" in failure(ha.invoke("dsh_secret", {}))
        assert ha.invoke("dsh_echo", {"text": '你好 <&> "\n'}) == '你好 <&> "\n'
        assert len(sidecars()) == 1


@BOTH_GENERATIONS
def test_calls_run_at_once_and_large_results_wait_for_room(site, generation):
    site.deploy({"p": site.plugin("p", GATE)})
    with running(site, generation=generation, shuffle=True, arena_size=3 << 20) as ha:
        sizes = [0, 65_533, 65_534, 65_535, *[900_000] * 6]
        calls = [ha.begin("dsh_hold", {"size": size, "text": str(n)}) for n, size in enumerate(sizes)]
        eventually(lambda: ha.invoke("dsh_holding", {}) == str(len(calls)))
        with ThreadPoolExecutor(len(calls)) as pool:
            results = pool.map(lambda call: call.result(), calls)
            ha.invoke("dsh_release", {})
            assert list(results) == ["x" * size + str(n) for n, size in enumerate(sizes)]


def test_a_result_larger_than_the_arena_is_cut_and_says_so(site):
    site.deploy({"p": site.plugin("p", "tool('big', () => 'y'.repeat(900000));" + ECHO)})
    with running(site, arena_size=700_000) as ha:
        text = ha.invoke("dsh_big", {})
        assert text.startswith("y" * 10_000) and "no room for 900002 bytes" in text
        assert ha.invoke("dsh_echo", {"text": "z" * 200_000}) == "z" * 200_000


def test_a_frame_that_moves_gets_its_result_at_the_new_place(site):
    site.deploy({"p": site.plugin("p", GATE)})
    with running(site) as ha:
        call = ha.begin("dsh_hold", {"text": "moved"})
        assert call.frame.handle == 0
        eventually(lambda: ha.invoke("dsh_holding", {}) == "1")
        ha.move(call)
        ha.invoke("dsh_release", {})
        assert call.result() == "moved"


@BOTH_GENERATIONS
def test_a_cancel_is_answered_and_reaches_the_plugin(site, generation):
    site.deploy({"p": site.plugin("p", GATE)})
    with running(site, generation=generation) as ha:
        ha.begin("dsh_holding", {}).cancel()  # while the sandbox starts
        call = ha.begin("dsh_hold", {"text": "late"})
        eventually(lambda: ha.invoke("dsh_holding", {}) == "1")
        call.cancel()
        assert isinstance(call.reply.exception(), Refusal)
        eventually(lambda: ha.invoke("dsh_aborted", {}) == "1")


def test_a_frame_that_went_to_another_before_the_cancel_is_left_alone(site):
    site.deploy({"p": site.plugin("p", GATE)})
    with running(site) as ha:
        call = ha.begin("dsh_hold", {"text": "late"})
        eventually(lambda: ha.invoke("dsh_holding", {}) == "1")
        ha.reuse(call.frame)
        ha.invoke("dsh_release", {})
        assert "given to another" in str(call.reply.exception(30))


def test_bad_calls_fail_by_name_and_cost_nothing_else(site):
    body = ECHO + "; tool('boom', () => { throw new Error('it broke') }); tool('stuck', () => sleep(60000))"
    site.deploy({"p": site.plugin("p", body, tools={"*": "allow", "stuck": {"timeout": "0.3s"}})})
    with running(site) as ha:
        assert "it broke" in failure(ha.invoke("dsh_boom", b"null"))
        for arguments, cause in ((b"{", "not JSON"), (b"[1]", "not a JSON object")):
            with pytest.raises(Refusal, match=cause):
                ha.invoke("dsh_echo", arguments)
        assert "text" in failure(ha.invoke("dsh_echo", {"text": 5}))
        with pytest.raises(Refusal, match="no handle"):
            ha.process.request("tool.invoke", {"name": "dsh_echo", "frame": {"handle": 5000}}).result(30)
        with pytest.raises(Refusal, match="no method"):
            ha.process.request("cleaner.invoke", {}).result(30)
        ha.process.send_bytes(
            b'\nnot json\n[]\n{"id":99999}\n{"method":"call.cancel","params":{"call_id":77}}\n'
        )
        assert ha.invoke("dsh_echo", {"text": "still here"}) == "still here"
        assert "timeout" in failure(ha.invoke("dsh_stuck", {}))


def png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    noise = random.Random(side)
    rows = b"".join(b"\0" + noise.randbytes(side) for _ in range(side))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@BOTH_GENERATIONS
def test_images_reach_the_kernel_as_images(site, generation):
    body = """ctx.tools.register({name: 'look', description: 'Look.', parameters: {type: 'object'},
      output: {schema: {}, render: (_, data) =>
        [{type: 'text', text: 'A picture.'}, {type: 'image', data, mimeType: 'image/png'}]},
      execute: async args => fs.readFileSync(args.path).toString('base64')})"""
    site.deploy({"p": site.plugin("p", body, files={"read": [site.workspace]}, limits={"result": "4MiB"})})
    with running(site, generation=generation) as ha:
        for side in (8, 1000):  # the second is too large for a line
            (path := site.workspace / "picture.png").write_bytes(png(side))
            assert ha.invoke("dsh_look", {"path": os.fspath(path)}) == "A picture.\n[1 image attached]"
            url = "data:image/png;base64," + base64.b64encode(png(side)).decode()
            assert ha.media == [{"type": "image_url", "image_url": {"url": url}}]
        ha.lacks = ("io.",)
        assert "did not take 1 image" in ha.invoke("dsh_look", {"path": os.fspath(path)})
