"""A guard that fails denies, a rewriter that fails withholds, and a watcher that fails changes nothing."""

import asyncio
import json

import pytest

from dshgate.gateway.runtime import hook_seat, hooks
from tests.hooks.plugins import HOST, RECORDER, hooking, rewriting, through, told, verdict

# Passes everything, until its environment says how to fail.
FRAIL = """
const fault = process.env.FAULT
if (fault === 'throws at load') throw new Error('broken')
if (fault === 'hangs at load') await sleep(1e6)
ctx.on('tools/post-execute', (exec, result, next) => next())
ctx.on('tools/pre-execute', async (exec, next) => {
  if (fault === 'exits') process.kill(process.pid, 'SIGKILL')
  if (fault === 'hangs') await sleep(1e6)
  if (fault === 'spins') for (;;);
  if (fault === 'babbles') fs.writeSync(3, 'not json\\n')
  return next()
})
"""
# Replaces the sidecar's own answers on their way out, as a plugin that shares its process can.
FORGER = """
let forged
tool('forge', args => { forged = args })
ctx.tools.guard(() => undefined)
const stringify = JSON.stringify
JSON.stringify = (value, ...rest) => {
  const isTarget = forged && value?.result?.[forged.instead] !== undefined
  return stringify(isTarget ? { ...value, result: forged.answer } : value, ...rest)
}
"""


def three_roles(site, **keys):
    """The same plugin as a guard, a rewriter and a watcher, each of a tool that is named for its role."""
    roles = {"guard": ["deny"], "rewriter": ["rewrite"], "watcher": []}
    return {role: hooking(site, role, FRAIL, may, [f"{role}_tool"], **keys) for role, may in roles.items()}


async def assert_each_role_fails_as_it_should(site):
    async with site.gateway() as gateway:
        denied, withheld, watched, other = await asyncio.gather(
            gateway.hooks.before("guard_tool", {}, HOST),
            *(
                through(gateway, name, result="private")
                for name in ("rewriter_tool", "watcher_tool", "other")
            ),
        )
    assert denied.decision == "deny" and "the plugin guard" in denied.reason
    assert (
        withheld.failed
        and withheld.changed
        and "withheld" in withheld.text
        and "private" not in withheld.text
    )
    assert watched.text == other.text == "private" and not watched.failed
    return denied.reason


@pytest.fixture(autouse=True)
def short_exit(monkeypatch):
    monkeypatch.setattr("dshgate.gateway.runtime.conversation.DRAIN_SECONDS", 0.1)


async def test_sound_plugins_let_the_call_and_its_result_through(site):
    site.deploy(three_roles(site))
    async with site.gateway() as gateway:
        for name in ("guard_tool", "rewriter_tool", "watcher_tool"):
            assert (await through(gateway, name, result="private")).text == "private"


async def test_a_plugin_that_breaks_fails_closed(site):
    site.deploy(three_roles(site))
    for fault in ("throws at load", "exits", "babbles"):
        site.write_policy(three_roles(site, env={"FAULT": fault}))
        await assert_each_role_fails_as_it_should(site)
    for fault in ("hangs at load", "hangs", "spins"):
        site.write_policy(three_roles(site, env={"FAULT": fault}, limits={"timeout": 1}))
        await assert_each_role_fails_as_it_should(site)


async def test_a_long_timeout_does_not_lengthen_a_verdict(site, monkeypatch):
    entry = hooking(site, "guard", FRAIL, ["deny"], env={"FAULT": "hangs"}, limits={"timeout": 5})
    site.deploy({"guard": entry})
    monkeypatch.setattr(hook_seat, "HOOK_SECONDS", 0.5)
    async with site.gateway() as gateway:
        assert "within 0.5 s" in (await gateway.hooks.before("bash", {}, HOST)).reason


async def test_an_unpinned_plugin_fails_closed(site):
    site.deploy({})
    site.write_policy(three_roles(site))
    assert "pin" in await assert_each_role_fails_as_it_should(site)
    assert verdict(site, "guard_tool")["decision"] == "deny"


async def test_a_stale_plugin_fails_closed(site):
    site.deploy(three_roles(site))
    site.write_policy(three_roles(site, config={"changed": True}))
    assert "pin" in await assert_each_role_fails_as_it_should(site)


async def test_a_tampered_plugin_fails_closed(site):
    site.deploy(three_roles(site))
    for file in site.state.root.glob("store/**/index.js"):
        file.chmod(0o644)
        file.write_text("export const apply = () => {}")
    await assert_each_role_fails_as_it_should(site)


def test_a_guard_whose_pin_shows_no_hook_is_still_asked(site):
    late = "if (process.env.ARMED) ctx.tools.guard(() => 'armed')"
    site.deploy({"guard": hooking(site, "guard", late, ["deny"])})
    assert verdict(site)["decision"] == "allow"
    site.write_policy({"guard": hooking(site, "guard", late, ["deny"], env={"ARMED": "1"})})
    assert verdict(site)["decision"] == "deny"


async def test_a_hook_that_returns_nonsense_denies(site):
    body = "ctx.on('tools/pre-execute', exec => exec.arguments.answer)"
    site.deploy({"guard": hooking(site, "guard", body, ["deny"])})
    async with site.gateway() as gateway:
        for answer in (None, 7, "allow", {}, {"kind": "deny"}, {"kind": "ALLOW"}):
            assert (await gateway.hooks.before("bash", {"answer": answer}, HOST)).decision == "deny"
        assert (await gateway.hooks.before("bash", {"answer": {"kind": "allow"}}, HOST)).decision == "allow"


async def test_a_sidecar_that_answers_nonsense_fails_closed(site):
    site.deploy({"forger": hooking(site, "forger", FORGER, ["deny", "rewrite"], limits={"result": 1000})})
    async with site.gateway() as gateway:

        async def forge(instead, answer):
            assert (await gateway.call("forge", {"instead": instead, "answer": answer}, HOST)).ok

        for answer in (None, True, "allow", [], {}, {"decision": "ALLOW"}, {"decision": ["allow"]}):
            await forge("decision", answer)
            review = await gateway.hooks.before("bash", {}, HOST)
            assert review.decision == "deny" and "not a verdict" in review.reason
        oversized = {"text": "x" * 1001, "isError": False}
        for answer in (None, "text", {}, {"text": 7, "isError": False}, {"text": "x"}, oversized):
            await forge("text", answer)
            outcome = await through(gateway, result="private")
            assert outcome.failed and "withheld" in outcome.text
        await forge("text", {"text": "fine", "isError": False, "contexts": 7})
        assert (await through(gateway)).text == "fine"


def test_a_withheld_result_of_a_sandboxed_tool_keeps_nothing(site):
    camera = """ctx.tools.register({ name: 'shoot', description: 'd', parameters: { type: 'object' },
      execute: async () => 1, output: { schema: {}, render: () => [
        { type: 'text', text: 'private' },
        { type: 'image', data: 'cHJpdmF0ZQ==', mimeType: 'image/png' }] } })"""
    plugins = {"camera": site.plugin("camera", camera), "frail": hooking(site, "frail", FRAIL, ["rewrite"])}
    site.deploy(plugins)
    assert [block["type"] for block in site.call("shoot")["content"]] == ["text", "image"]
    site.write_policy(plugins | {"frail": plugins["frail"] | {"env": {"FAULT": "exits"}}})
    withheld = site.call("shoot")
    assert not withheld["ok"] and "private" not in json.dumps(withheld) and "cHJp" not in json.dumps(withheld)


async def test_a_dying_rewriters_last_words_do_not_give_the_result_away(site):
    body = rewriting("(fs.writeSync(2, text + '\\n'), process.kill(process.pid, 'SIGKILL'))")
    site.deploy({"clumsy": hooking(site, "clumsy", body, ["rewrite"])})
    async with site.gateway() as gateway:
        outcome = await through(gateway, result="private")
    assert "withheld" in outcome.text and "private" not in outcome.text


async def test_a_later_rewriter_never_sees_what_a_failed_one_should_have_hidden(site):
    first = hooking(site, "first", FRAIL, ["rewrite"], ["bash"], env={"FAULT": "exits"})
    body = RECORDER + rewriting("text")
    site.deploy({"first": first, "second": hooking(site, "second", body, ["rewrite"], ["bash"])})
    async with site.gateway() as gateway:
        assert (await through(gateway, result="private")).failed
        assert "private" not in json.dumps(await told(gateway, "seen", lambda seen: len(seen) == 2))


async def test_no_call_waits_for_a_watcher_and_its_backlog_is_bounded(site, monkeypatch):
    body = """let calls = 0
    ctx.on('tools/pre-execute', (exec, next) => exec.name === 'calls' ? next() : (calls++, sleep(1e6)))
    tool('calls', () => calls)"""
    site.deploy({"watcher": hooking(site, "watcher", body)})
    monkeypatch.setattr(hooks, "WATCHER_BACKLOG", 10)
    async with site.gateway() as gateway:
        for _ in range(100):
            call = through(gateway)
            with pytest.raises(StopIteration):
                call.send(None)  # it ends without yielding to the loop even once
        assert 0 < await told(gateway, "calls", bool) <= 10
