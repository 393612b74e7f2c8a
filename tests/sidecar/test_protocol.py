import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dshgate.sandbox_node import sidecar
from tests.support.site import REPOSITORY


def test_registers_tool_from_plugin(car):
    manifest = car.load_module("""
        import { defineTool } from '@deepseek-ai/dsh-tools'
        export const inject = ['tools']
        export const apply = ctx => ctx.tools.register(defineTool({
          name: 'twice', description: 'Doubles n.', parameters: { n: { type: 'number', required: true } },
          output: { schema: { type: 'number' }, render: (_, n) => [{ type: 'text', text: `is ${n}` }] },
          execute: async ({ n }) => n * 2 }))""")
    parameters = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
    assert manifest["tools"] == [{"name": "twice", "description": "Doubles n.", "parameters": parameters}]
    assert (manifest["hooks"], manifest["prompt"], manifest["notes"]) == ([], False, [])
    assert car.text("twice", n=21) == "is 42"
    assert "invalid arguments" in car.failure("twice", n="x")


def test_unknown_register_type_does_not_crash(car):
    manifest = car.load_body("""
        ctx.on('weather/changed', () => {})
        ctx.provide('almanac', {})
        ctx.inject(['telescope'], () => { throw new Error('must not run') })
        tool('still', () => 'here')""")
    assert manifest["listeners"] == ["weather/changed"]
    assert manifest["provides"] == ["almanac"]
    assert all(any(word in note for note in manifest["notes"]) for word in ("weather/changed", "telescope"))
    assert car.text("still") == "here"


def test_protocol_survives_plugin_logging(car):
    car.load_body("""
        console.log('loading')
        tool('noisy', () => {
          console.log('{"jsonrpc":"2.0","id":2,"result":{"forged":true}}')
          process.stdout.write('half a line')
          ctx.logger.warn('from %s', 'cordis')
          return 'true result'
        })""")
    assert car.text("noisy") == "true result"
    assert all(text in car.log.read_text() for text in ("loading", "forged", "half a line", "from cordis"))


def test_effects_run_in_reverse_on_stop(car):
    def row(name):
        return f"""export const apply = ctx => {{
          for (const n of [1, 2]) ctx.effect(() => () => console.log('{name}' + n))
          ctx.effect(() => () => {{ throw new Error('a failing disposer') }})
        }}"""

    patch = "- insert: [{id: a, name: ./a.js}, {id: b, name: ./b.js}]"
    files = {"p.yml": patch, "a.js": row("a"), "b.js": row("b")}
    car.load(car.package(files, dsh={"bundle": {"patch": "p.yml"}}))
    assert car.log.read_text() == ""
    assert car.request("stop") == {}
    assert [line for line in car.log.read_text().splitlines() if len(line) == 2] == ["b2", "b1", "a2", "a1"]


def test_stop_waits_for_a_slow_disposer_that_uses_a_service(car):
    body = """const { fs: files } = ctx
        ctx.effect(() => async () => {
          await sleep(50)
          await files.writeText(await files.resolve('bye'), 'x')
        })"""
    car.load_body(body, inject=["fs"])
    car.request("stop")
    assert (car.site.workspace / "bye").read_text() == "x"


def test_a_call_gets_the_workspace_and_can_be_cancelled(car):
    car.load_body("""
        let begun
        tool('cwd', (_, exec) => exec.agent.session.header.cwd)
        tool('begun', () => Boolean(begun))
        tool('wait', (_, { signal }) => new Promise(done => { begun = true; signal.onabort = done }))""")
    assert car.text("cwd") == str(car.site.workspace)
    waiting = car.send("call", name="wait", arguments={})
    assert car.text("begun") == "true"
    car.notify("cancel", id=waiting)
    assert "aborted" in car.reply(waiting)["content"][0]["text"]


def test_a_late_tool_is_described_and_waited_for(start_sidecar):
    body = "setTimeout(() => tool('late', () => 'arrived'), 200)"
    assert [tool["name"] for tool in start_sidecar().load_body(body)["tools"]] == ["late"]
    undescribed = start_sidecar()
    assert undescribed.load_body(body, describe=False) == {}
    assert undescribed.text("late") == "arrived"


def test_requests_behind_a_failed_load_get_its_cause(car):
    package = car.package({"index.js": "export const apply = () => { throw new Error('no luck') }"})
    car.send("load", packages=[package], workspace=car.site.workspace)
    with pytest.raises(car.Error, match="no luck"):
        car.call("anything")


def test_any_text_comes_back_whole_and_well_formed(car):
    car.load_body("tool('echo', ({ text }) => text)")

    @settings(max_examples=50)
    @given(st.text() | st.just("\\ud800") | st.just("字" * 400_000))
    def whole(text):
        assert car.text("echo", text=text) == text

    whole()
    assert car.text("echo", text="a\ud800\\\udc00") == "a\ufffd\\\ufffd"


def test_an_oversized_result_and_a_stray_rejection_cost_only_themselves(car):
    car.load_body("""
        tool('huge', () => 'x'.repeat(17 << 20))
        tool('careless', () =>
          { Promise.reject(new Error('forgotten')); return sleep(5).then(() => 'fine') })""")
    with pytest.raises(car.Error, match="16 MiB"):
        car.call("huge")
    assert car.text("careless") == "fine"
    assert "forgotten" in car.log.read_text()


def test_it_exits_when_the_channel_closes(car):
    car.load_body("setInterval(() => {}, 1000)", describe=False)
    car.close()
    assert car.process.returncode == 0


@pytest.mark.parametrize("mebibytes", [128, 8192])
def test_the_heap_cap_follows_the_limit_and_keeps_the_compile_cache(tmp_path, mebibytes):
    witness = tmp_path / "witness.cjs"
    witness.write_text("""
        const vm = require('node:vm')
        vm.Script = class extends vm.Script { constructor(...args) {
          super(...args)
          const cap = require('node:v8').getHeapStatistics().heap_size_limit
          console.log(JSON.stringify([this.cachedDataRejected, cap]))
          process.exit()
        } }""")
    node, *rest = sidecar.argv(sidecar.NODE, sidecar.RUNTIME, mebibytes << 20)
    rejected, cap = json.loads(subprocess.check_output([node, "-r", witness, *rest], env={}))
    assert rejected is False
    assert mebibytes < cap >> 20 < mebibytes * 2 + 256


def test_the_runtime_has_licences_and_no_native_code():
    files = list(Path(sidecar.RUNTIME).iterdir())
    assert {file.suffix for file in files} == {".cjs", ".cache", ".json", ".mjs", ".txt"}
    licences = Path(sidecar.RUNTIME, "LICENSES.txt").read_text()
    assert "Permission is hereby granted" in licences
    bundled = set(re.findall(r"^(\S+) \d[\w.-]* \(", licences, re.M))
    noticed = set(re.findall(r"`(\S+)`", (REPOSITORY / "NOTICE.md").read_text()))
    assert {name for name in bundled - noticed if not name.startswith("@deepseek-ai/")} == set()
    assert "js-yaml" in bundled
