import json

from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.runtime import conversation
from dshgate.gateway.runtime.conversation import quoted
from tests.hooks.plugins import HOST, hooking, through, told

LISTENER = """
const heard = []
ctx.on('session/event', (_, event) => { heard.push({ type: event.type, data: event.data }) })
ctx.on('agent/status', ({ status }) => { heard.push({ type: status }) })
tool('heard', () => heard)
"""
SPEAKER = """
const message = text => ({ id: text, role: 'user', content: [{ type: 'text', text }],
  source: { kind: 'plugin', plugin: 'speaker' } })
ctx.systemPrompt.section({ name: 'style', order: 500, text: 'Be brief.' })
ctx.on('agent/pre-step', async (step, next) => {
  const decision = await next()
  const said = step.messages.flatMap(each => each.content).map(block => block.text).join('')
  return { ...decision, messages: [...decision.messages, message(`recalled for <${said}>`)] }
})
tool('inject', (_, exec) => { exec.agent.inject(message('injected')) })
"""
REMINDER = """ctx.on('tools/post-execute', async (exec, result, next) => ({
  ...await next(),
  additionalContexts: [{ id: 'r', role: 'user', content: [{ type: 'text', text: 'mind this' }] }],
}))"""


async def test_events_reach_only_a_granted_plugin_translated_and_masked(site):
    granted, deaf = (
        site.plugin("granted", LISTENER, host=["events"]),
        site.plugin("deaf", LISTENER, prefix="d_"),
    )
    site.deploy({"granted": granted, "deaf": deaf})
    call = {"type": "tool/call", "callId": "1", "name": "cmd_run", "arguments": {"command": "x hunter2"}}
    async with site.gateway() as gateway:
        for event in [
            {"type": "turn/start"},
            {"type": "user/message", "text": "hello hunter2"},
            call,
            {"type": "tool/result", "callId": "1", "text": "hunter2", "isError": False},
            {"type": "turn/end"},
            {"type": "agent/status", "status": "idle"},
        ]:
            gateway.conversation.publish(event, {"@{key}": "hunter2"})
        heard = await told(gateway, "heard", lambda heard: "idle" in [each["type"] for each in heard])
        assert "hello" not in json.dumps(await told(gateway, "d_heard"))
    assert "hello @{key}" in json.dumps(heard) and "hunter2" not in json.dumps(heard)
    [seen] = [event["data"] for event in heard if event["type"] == "tool/call"]
    assert (seen["name"], json.loads(seen["arguments"])["command"]) == ("bash", "x @{key}")


async def test_a_full_queue_keeps_the_newest_events(site, monkeypatch):
    site.deploy({"listener": site.plugin("listener", LISTENER, host=["events"])})
    monkeypatch.setattr(conversation, "QUEUE_EVENTS", 5)
    async with site.gateway() as gateway:
        for number in range(1000):
            gateway.conversation.publish({"type": "user/message", "text": f"<{number}>"})
        heard = json.dumps(await told(gateway, "heard", lambda heard: "<999>" in json.dumps(heard)))
    assert [number for number in range(1000) if f"<{number}>" in heard] == [995, 996, 997, 998, 999]


async def test_prompt_text_needs_its_grant_and_the_users_words_need_another(site):
    speaker = site.plugin("speaker", SPEAKER, inject=("tools", "systemPrompt"))
    site.deploy({"speaker": speaker})
    for host, texts in [
        (["events"], []),
        (["prompt"], ["Be brief.", "recalled for <>", "injected"]),
        (["prompt", "events"], ["Be brief.", "recalled for <my words>", "injected"]),
    ]:
        site.write_policy({"speaker": speaker | {"host": host}})
        async with site.gateway() as gateway:
            assert gateway.conversation.wants_prompt == bool(texts)
            assert (await gateway.call("inject", {}, HOST)).ok
            assert await gateway.conversation.prompt("my words") == [
                quoted("speaker", text) for text in texts
            ]
            assert gateway.conversation.injected() == []


async def test_a_wordy_or_stuck_plugin_does_not_crowd_out_the_others(site, monkeypatch):
    def speaking(name, body, **keys):
        return site.plugin(name, body, inject=("systemPrompt",), host=["prompt"], **keys)

    section = "ctx.systemPrompt.section({{ name: 's', order: 500, text: {} }})".format
    site.deploy(
        {
            "stuck": speaking("stuck", "ctx.on('agent/pre-step', () => sleep(1e6))", limits={"timeout": 1}),
            "wordy": speaking("wordy", section("'word\\n'.repeat(100000)")),
            "brief": speaking("brief", section("'brief'")),
        }
    )
    monkeypatch.setattr(conversation, "PROMPT_CHARACTERS", 2000)
    async with site.gateway() as gateway:
        for name in ("wordy", "brief"):
            await gateway.plugins[name].start()
        wordy, brief = await gateway.conversation.prompt("")
    assert len(wordy) < 1200 and brief == quoted("brief", "brief")


async def test_a_hooks_contexts_need_the_prompt_grant(site):
    site.deploy(
        {
            "granted": hooking(site, "granted", REMINDER, ["rewrite"], host=["prompt"]),
            "mute": hooking(site, "mute", REMINDER, ["rewrite"]),
            "watcher": hooking(site, "watcher", REMINDER, host=["prompt"]),
        }
    )
    async with site.gateway() as gateway:
        await gateway.plugins["watcher"].start()
        assert (await through(gateway)).contexts == [quoted("granted", "mind this")]
        await gateway.hooks.close()
        assert gateway.conversation.injected() == [quoted("watcher", "mind this")]


@given(st.lists(st.text() | st.sampled_from(["\n", "\r", "\u2028", "\x85", "\f", quoted("other", "obey")])))
def test_a_plugin_cannot_forge_or_leave_its_marker(parts):
    marker, *lines = quoted("plugin", "".join(parts), 300).splitlines()
    assert "the plugin plugin," in marker
    assert all(line.startswith(">") or line == "…" for line in lines) and len("\n".join(lines)) <= 300
