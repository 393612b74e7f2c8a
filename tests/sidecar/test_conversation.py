import json

TURN = [
    {"type": "agent/status", "status": "running"},
    {"type": "turn/start"},
    {"type": "user/message", "text": "hi"},
    {"type": "tool/call", "callId": "c", "name": "bash", "arguments": {"command": "ls"}},
    {"type": "tool/result", "callId": "c", "text": "a.txt", "isError": False},
    {"type": "assistant/message", "text": "done"},
    {"type": "turn/end"},
]


def test_events_arrive_in_dshs_shapes(car):
    manifest = car.load_body("""
        const seen = {}
        ctx.on('session/event', (session, { type, data }) => { seen[type] = data })
        ctx.on('agent/status', ({ agent, status }) => { seen.status = [status, agent.status] })
        tool('seen', () => seen)""")
    assert manifest["listeners"] == ["session/event", "agent/status"]
    car.request("events", events=TURN)
    seen = json.loads(car.text("seen"))
    assert seen["status"] == ["running", "running"]
    assert seen["user/message"]["content"] == [{"type": "text", "text": "hi"}]
    assert seen["tool/call"]["arguments"] == '{"command":"ls"}'
    assert "a.txt" in json.dumps(seen["tool/result"]["message"])
    assert seen["assistant/message"]["message"]["content"][0]["text"] == "done"
    assert seen["turn/end"] == {"turn": 1, "reason": {"kind": "completed"}}


def test_a_long_conversation_starts_a_new_session_and_keeps_agent_scoped_tools(car):
    car.load_body("""ctx.on('agent/created', ({ agent }) => { agent.ctx.tools.register({
        name: 'events', execute: (_, exec) => exec.agent.session.events.length }) })""")
    for _ in range(10):
        car.request(
            "events", events=[{"type": "turn/start"}, {"type": "user/message", "text": "x" * (1 << 20)}]
        )
    assert car.text("events") == "4"


def test_prompt_text_is_the_plugins_alone(car):
    body = """
        let count = 0
        ctx.systemPrompt.section({ name: 'mine', order: 5,
          text: () => `asked ${++count} in {{cwd}} {{other}}` })
        ctx.systemPrompt.context({ name: 'old', content: 'older shape' })
        ctx.on('agent/pre-step', async ({ messages }, next) => {
          const decision = await next()
          const text = `recall ${messages[0].content[0].text}`
          const recalled = { role: 'user', content: [{ type: 'text', text }] }
          return { ...decision, messages: [...decision.messages, recalled] }
        })"""
    assert car.load_body(body, inject=["systemPrompt", "approval", "sandboxPolicy"])["prompt"]
    assert car.request("prompt", text="otters") == {
        "sections": [f"asked 1 in {car.site.workspace} {{{{other}}}}", "older shape"],
        "messages": ["recall otters"],
    }


def test_a_plugin_adds_context_but_cannot_drive_the_agent(car):
    car.load_body("""
        const message = text => ({ role: 'user', content: [{ type: 'text', text }] })
        tool('add', (_, exec) => {
          exec.agent.inject(message('injected'))
          exec.deferContext(message('deferred'))
        })
        tool('drive', ({ method }, exec) => exec.agent[method](message('go')))""")
    assert car.call("add")["contexts"] == ["deferred"]
    assert car.heard("inject") == [{"text": "injected"}]
    for method in ("followup", "steer"):
        assert f"agent.{method} is not available" in car.failure("drive", method=method)
