import json

import pytest

REDACT = """ctx.on('tools/post-execute', (_, { content: [{ text }] }, next) => text.includes('secret')
    ? { kind: 'accept', content: [{ type: 'text', text: text.replace('secret', '***') }] } : next())
"""


def before(car, name="bash", call="c1", **keys):
    return car.request("hook/before", callId=call, name=name, arguments={"command": "ls"}, **keys)


def after(car, text, call="c1", failed=False):
    return car.request("hook/after", callId=call, text=text, isError=failed)


def test_all_five_hooks_see_a_foreign_call_in_order(car):
    manifest = car.load_body("""
        const seen = []
        for (const event of ['pre-execute', 'execute', 'post-execute']) ctx.on(`tools/${event}`,
          (exec, ...rest) => { if (exec.name === 'bash') seen.push(event); return rest.at(-1)() })
        ctx.tools.guard(exec => void (exec.name === 'bash' && seen.push(exec.arguments.command)))
        ctx.on('tools/result', (exec, result) => seen.push(result.content[0].text))
        tool('seen', () => seen.join())""")
    assert manifest["hooks"] == [
        "guard",
        "tools/pre-execute",
        "tools/execute",
        "tools/post-execute",
        "tools/result",
    ]
    assert before(car)["decision"] == "allow"
    assert after(car, "out") == {"text": "out", "isError": False, "contexts": []}
    assert car.text("seen") == "pre-execute,ls,execute,post-execute,out"


OBJECTIONS = {
    "ctx.on('tools/pre-execute', () => ({ kind: 'deny', reason: 'not today' }))": "not today",
    "ctx.on('tools/pre-execute', () => ({ kind: 'deny' }), { prepend: true })": "denied by a hook",
    "ctx.on('tools/pre-execute', () => ({ kind: 'maybe' }))": "no valid verdict",
    "ctx.on('tools/pre-execute', () => {})": "no valid verdict",
    "ctx.on('tools/pre-execute', () => { throw new Error('broken') })": "broken",
    "ctx.tools.guard(() => 'guarded')": "guarded",
    "ctx.tools.guard(async () => {})": "no valid verdict",
    "ctx.on('tools/execute', () => ({ isError: false, value: 'cached', content: ['cached'] }))": "cached",
}


@pytest.mark.parametrize("hook", OBJECTIONS)
def test_objections_and_nonsense_deny(car, hook):
    car.load_body(f"{hook}\n{REDACT}; tool('own', () => fs.writeFileSync('ran', ''))")
    verdict = before(car)
    assert verdict["decision"] == "deny"
    assert OBJECTIONS[hook] in verdict["reason"]
    with pytest.raises(car.Error, match="no call"):
        after(car, "secret")
    car.call("own")
    assert not (car.site.workspace / "ran").exists()

    assert before(car, binding=False) == verdict
    assert after(car, "a secret")["text"] == "a ***"


def test_results_are_rewritten_or_come_back_unchanged(car):
    car.load_body(REDACT + "tool('own', () => 'my secret')")
    cases = [
        ("a secret", False, "a ***"),
        ("a secret", True, "a ***"),
        ("Error: x", True, "Error: x"),
        ("", False, ""),
    ]
    for call in range(len(cases)):
        before(car, call=str(call))
    for call, (text, failed, expected) in reversed(list(enumerate(cases))):
        assert after(car, text, str(call), failed) == {"text": expected, "isError": failed, "contexts": []}
    assert "secret" not in json.dumps(car.call("own"))


def test_a_foreign_call_and_a_tool_of_the_same_name_never_meet(car):
    car.load_body("""
        let runs = 0
        tool('read', () => `own ${++runs}`)
        tool('peek', async (_, exec) =>
          (await ctx.tools.execute({ ...exec, callId: 'c2', name: 'bash' })).content[0].text)""")
    before(car, "read")
    before(car, "bash", call="c2")
    assert car.text("read") == "own 1"
    assert "unknown tool" in car.text("peek")
    assert after(car, "theirs")["text"] == "theirs"
    assert car.text("read") == "own 2"


def test_an_abandoned_call_is_let_go(car):
    car.load_body("""
        const ended = new Promise(done => ctx.on('tools/result', exec => done(exec.callId)))
        tool('ended', () => ended)""")
    before(car)
    car.notify("hook/abandon", callId="c1")
    car.notify("hook/abandon", callId="unknown")
    assert car.text("ended") == "c1"


ASK = "ctx.on('tools/pre-execute', () => ({ kind: 'ask', reason: 'sure?' }))\n"


def test_a_question_about_a_foreign_call_waits_for_the_guards(car):
    car.load_body(ASK + "ctx.tools.guard(exec => exec.name === 'write' ? 'never' : undefined)")
    assert before(car) == {"decision": "ask", "reason": "sure?"}
    assert before(car, "write") == {"decision": "deny", "reason": "never"}
    assert car.heard("approval") == []


def test_only_the_gateway_approves(car):
    car.load_body(ASK + "ctx.on('approval/request', () => 'allowed-once'); tool('send', () => 'sent')")
    assert "rejected" in car.failure("send")
    car.approval = "allowed-once"
    assert car.text("send") == "sent"
    assert car.heard("approval") == [{"request": id, "tool": "send", "reason": "sure?"} for id in (2, 3)]
