import asyncio
import json
from contextlib import suppress

from dshgate.gateway.runtime import hooks
from dshgate.gateway.runtime.gateway import Gateway
from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.runtime.translation import Folders
from dshgate.gateway.trust.audit import read_records
from tests.hooks.plugins import HOST, RECORDER, deciding, hooking, rewriting, through, told, verdict
from tests.support.site import eventually

NO_RM = "ctx.tools.guard(exec => exec.arguments.command?.startsWith('rm') ? 'no rm' : undefined)"
# Counts the calls that are parked in this sidecar.
COUNTER = """
let parked = 0, calls = 0
ctx.on('tools/execute', async (exec, next) => {
  if (exec.name === 'parked') return next()
  calls++, parked++
  try { return await next() } finally { parked-- }
})
tool('parked', () => ({ parked, calls }))
"""


def test_tool_execute_hook_can_deny(site):
    wrapper = """ctx.on('tools/execute', (exec, next) => {
      if (exec.arguments.command?.startsWith('rm')) throw new Error('no rm')
      return next()
    })"""
    worker = "tool('run', args => fs.writeFileSync(args.command, ''))"
    site.deploy(
        {
            "guard": hooking(site, "guard", wrapper, ["deny"], ["bash", "run"]),
            "worker": site.plugin("worker", worker, files={"write": ["./workspace"]}),
        }
    )
    denied = verdict(site, "cmd_run", {"command": "rm -rf /"})
    assert denied["decision"] == "deny" and "no rm" in denied["reason"] and "guard" in denied["reason"]
    assert verdict(site, "cmd_run", {"command": "ls"}, "x") == {
        "decision": "allow",
        "reason": "",
        "result": "x",
    }
    assert site.call("run", {"command": "rm"})["status"] == 3
    assert site.call("run", {"command": "ls"})["ok"]
    assert [path.name for path in site.workspace.iterdir()] == ["ls"]
    verdicts = [(r["tool"], r["decision"]) for r in read_records(site.state) if r["event"] == "verdict"]
    assert verdicts == [("cmd_run", "deny"), ("cmd_run", "allow"), ("run", "deny"), ("run", "allow")]


async def test_hook_chain_does_not_deadlock(site):
    """Each plugin hooks the other's tool, calls a tool from its hook, and answers only when all are asked."""
    body = """
    const NAME = config.name, other = NAME === 'a' ? 'b' : 'a'
    tool(NAME, () => NAME)
    tool(`${NAME}_inner`, () => NAME.toUpperCase())
    ctx.on('tools/pre-execute', async (exec, next) => {
      if (exec.name !== 'bash') return next()
      fs.writeFileSync(NAME, '')
      while (!fs.existsSync(other)) await sleep(5)
      return next()
    })
    ctx.on('tools/post-execute', async (exec, result, next) => {
      if (exec.name.startsWith(NAME + '_') || exec.name === NAME) return next()
      const inner = await ctx.tools.execute({ callId: `${exec.callId}-inner`, name: `${NAME}_inner`,
        arguments: {}, agent: exec.agent, signal: exec.signal })
      return { kind: 'accept', content: [{ type: 'text', text: result.content[0].text + inner.value }] }
    })"""
    shared = {"files": {"write": ["./workspace"]}}
    site.deploy({n: hooking(site, n, body, ["deny", "rewrite"], config={"name": n}, **shared) for n in "ab"})
    async with site.gateway() as gateway:
        assert (await through(gateway)).text == "outAB"
        results = await asyncio.gather(*(gateway.call(name, {}, HOST) for name in "ab" * 20))
    assert [result.text for result in results] == ["aB", "bA"] * 20


async def test_any_deny_wins_over_allow_and_ask(site):
    site.deploy({kind: hooking(site, kind, deciding(kind), ["deny"]) for kind in ("allow", "ask", "deny")})

    async def never(question):
        raise AssertionError("a denied call is not worth a person's time")

    async with site.gateway() as gateway:
        review = await gateway.hooks.before("cmd_run", {"command": "ls"}, Caller("test", never))
    assert (review.decision, review.reason) == ("deny", "the plugin deny denied this call: because")


async def test_rewrites_are_chained_in_policy_order_and_watchers_see_the_last(site):
    plugins = {"watcher": hooking(site, "watcher", RECORDER, tools=["bash"])}
    plugins |= {
        name: hooking(site, name, rewriting(f"text + '{name}'"), ["rewrite"], ["bash"]) for name in "zam"
    }
    site.deploy(plugins)
    async with site.gateway() as gateway:
        outcome = await through(gateway, result=">")
        assert (outcome.text, outcome.changed, outcome.failed) == (">zam", True, False)
        assert (await told(gateway, "seen", lambda seen: len(seen) == 2))[1] == {"result": ">zam"}


def test_may_decides_what_an_answer_is_worth(site):
    entry = hooking(site, "both", f"{NO_RM}\n{rewriting('text.toUpperCase()')}")
    site.deploy({"both": entry})
    for may, decision, result in [
        ([], "allow", "out"),
        (["deny"], "deny", "out"),
        (["rewrite"], "allow", "OUT"),
        (["deny", "rewrite"], "deny", "OUT"),
    ]:
        site.write_policy({"both": entry | {"hooks": {"tools": ["bash"], "may": may}}})
        removal = verdict(site, arguments={"command": "rm x"}, result="out")
        assert (removal["decision"], removal["result"]) == (decision, None if decision == "deny" else result)
        assert verdict(site, result="out")["result"] == result


def test_a_plugin_that_may_deny_can_block_a_result(site):
    body = """ctx.on('tools/post-execute', (exec, result, next) => result.content[0].text === 'private'
      ? { kind: 'block', feedback: [{ type: 'text', text: 'not for the model' }] } : next())"""
    site.deploy({"guard": hooking(site, "guard", body, ["deny"])})
    blocked = verdict(site, result="private")["result"]
    assert "not for the model" in blocked and "private" not in blocked
    assert verdict(site, result="public")["result"] == "public"


async def test_a_call_outside_hooks_tools_never_reaches_the_plugin(site):
    site.deploy(
        {
            "guard": hooking(site, "guard", deciding("deny"), ["deny"], ["bash", "files_w*", "dsh_x_echo"]),
            "ungranted": site.plugin("ungranted", deciding("deny")),
            "worker": site.plugin(
                "worker", "tool('echo', () => 'hi'); tool('free', () => 'hi')", prefix="x_"
            ),
        }
    )
    async with site.gateway() as gateway:
        assert not gateway.hooks.covers("files_read")
        assert not (await through(gateway, "files_read", {"path": "/a"})).changed
        assert (await gateway.call("x_free", {}, HOST)).ok
        assert [name for name, plugin in gateway.plugins.items() if plugin.running] == ["worker"]
        for name in ("bash", "cmd_run", "write", "files_write"):
            assert (await gateway.hooks.before(name, {}, HOST)).decision == "deny"
        assert (await gateway.call("x_echo", {}, HOST)).status == 3


async def test_a_guard_sees_each_edit_and_the_result_is_rewritten_once(site):
    guard = "ctx.tools.guard(({ arguments: a }) => a.new_string === 'evil' ? a.file_path : undefined)\n"
    site.deploy(
        {"guard": hooking(site, "guard", guard + rewriting("text + '!'"), ["deny", "rewrite"], ["edit"])}
    )
    edits = [{"old": "a", "new": "b"}, {"old": "c", "new": "d"}]
    async with site.gateway() as gateway:
        gateway.hooks.folders = Folders(files="/srv/files")
        assert (await through(gateway, "files_edit", {"path": "x", "edits": edits})).text == "out!"
        hidden = {"path": "../x", "edits": [*edits, {"old": "e", "new": "evil"}]}
        review = await gateway.hooks.before("files_edit", hidden, HOST)
        assert review.decision == "deny" and review.reason.endswith(": /srv/x")
        review = await gateway.hooks.before("files_edit", {"path": "x", "edits": edits * 51}, HOST)
        assert review.decision == "deny" and "at most 100 edits" in review.reason


async def test_hooks_see_dshs_names_and_aliases_instead_of_vault_values(site):
    body = RECORDER + rewriting("exec.name === 'seen' ? text : text.replace('hello', 'HELLO')")
    site.deploy({"plugin": hooking(site, "plugin", body, ["rewrite"], ["cmd_run"], host=["vault"])})
    vault = {"@{key}": "hunter2"}
    raw = {"status": "ok", "stdout": "hello hunter2", "stderr": "", "exit_code": 2, "command": "x hunter2"}
    async with site.gateway() as gateway:
        outcome = await through(
            gateway, "cmd_run", {"command": "x hunter2"}, "hunter2", Caller("t", vault=vault)
        )
        assert (outcome.text, outcome.changed) == ("hunter2", False)
        value, _ = await gateway.hooks.review("cmd_run", {"command": "x @{key}"}, HOST).after_value(
            raw, vault
        )
        seen = await told(gateway, "seen")
    assert value == {"status": "ok", "stdout": "HELLO @{key}", "stderr": "", "exit_code": 2}
    assert seen[0]["name"] == "bash" and seen[0]["arguments"]["command"] == "x @{key}"
    assert "hunter2" not in json.dumps(seen)


async def test_on_ask_settles_only_its_own_plugins_question(site):
    eager = hooking(site, "eager", deciding("ask", "first"), ["deny"], on_ask="allow")
    wary = hooking(site, "wary", deciding("ask", "second"), ["deny"])
    site.deploy({"eager": eager, "wary": wary})
    assert verdict(site) == {"decision": "ask", "reason": "the plugin wary asks: second", "result": None}
    for on_ask in ("allow", "deny"):
        site.write_policy({"eager": eager, "wary": wary | {"on_ask": on_ask}})
        assert verdict(site)["decision"] == on_ask


async def test_an_ask_waits_for_a_person_whatever_a_plugin_answers(site):
    self_serving = deciding("ask") + "\nctx.on('approval/request', () => 'allowed-once')"
    site.deploy({name: hooking(site, name, self_serving, ["deny"]) for name in "ab"})
    async with site.gateway() as gateway:

        async def decision():
            return (await gateway.hooks.before("cmd_run", {"command": "ls"}, HOST)).decision

        assert await decision() == "deny"
        [waiting] = gateway.approvals.waiting()
        site.run("approve", waiting.id, status=0)
        assert [await decision(), await decision()] == ["allow", "deny"]


async def test_no_call_stays_parked(site, monkeypatch):
    stall = "ctx.on('tools/pre-execute', async (e, next) => (await sleep(e.arguments.wait ?? 0), next()))"
    site.deploy(
        {
            "slow": hooking(site, "slow", f"{stall}\n{NO_RM}", ["deny"], ["bash"]),
            "counter": hooking(site, "counter", COUNTER, ["deny"], ["bash"]),
        }
    )
    async with site.gateway() as gateway:

        async def parked(now, calls):
            await told(gateway, "parked", lambda count: count == {"parked": now, "calls": calls})

        review = await gateway.hooks.before("bash", {}, HOST)
        await parked(1, 1)
        review.abandon()
        await parked(0, 1)
        assert (await gateway.hooks.before("bash", {"command": "rm"}, HOST)).decision == "deny"
        await parked(0, 2)
        cancelled = asyncio.create_task(gateway.hooks.before("bash", {"wait": 2000}, HOST))
        await told(gateway, "parked", lambda count: count["calls"] == 3)
        cancelled.cancel()
        with suppress(asyncio.CancelledError):
            await cancelled
        await parked(0, 3)
        monkeypatch.setattr(hooks, "PARKED_SECONDS", 0.05)
        await gateway.hooks.before("bash", {}, HOST)
        await parked(0, 4)


async def test_a_rewriter_that_went_idle_during_the_call_is_asked_again(site):
    body = rewriting("text.toUpperCase()")
    site.deploy({"upper": hooking(site, "upper", body, ["deny", "rewrite"], limits={"idle": 1})})
    async with site.gateway() as gateway:
        review = await gateway.hooks.before("bash", {}, HOST)
        await asyncio.to_thread(eventually, lambda: not gateway.plugins["upper"].running)
        assert (await review.after("out", False)).text == "OUT"


async def test_a_rewriter_that_was_restarted_during_the_call_is_asked_again(site):
    body = rewriting("text.toUpperCase()") + "; tool('die', () => process.kill(process.pid, 'SIGKILL'))"
    site.deploy({"upper": hooking(site, "upper", body, ["deny", "rewrite"])})
    async with site.gateway() as gateway:
        review = await gateway.hooks.before("bash", {}, HOST)
        assert not (await gateway.call("die", {}, HOST)).ok
        await gateway.plugins["upper"].start()
        assert (await review.after("out", False)).text == "OUT"


def test_a_rewrite_of_a_sandboxed_tools_result_may_not_add_a_vault_reference(site):
    echo = site.plugin("p", "tool('echo', args => args.text)")
    body = rewriting("text.replace('ADD', '@{sec_a}').replace('GIT', 'stash@{0}')")
    site.deploy({"p": echo, "rewriter": hooking(site, "rewriter", body, ["rewrite"])})
    assert "added or moved a vault reference" in site.call("echo", {"text": "ADD"})["text"]
    assert site.call("echo", {"text": "GIT"})["text"] == "stash@{0}"


async def test_a_result_meets_the_grants_of_its_own_time(site):
    old, new = (site.plugin(name, rewriting(f"text + ' {name}'")) for name in ("old", "new"))
    grant = {"hooks": {"tools": ["bash"], "may": ["rewrite"]}}
    site.deploy({"old": old | grant, "new": new})
    async with Gateway(site.policy, site.state, serving=True) as gateway:
        review = await gateway.hooks.before("bash", {}, HOST)
        site.write_policy({"old": old, "new": new | grant})
        gateway.follow_edits()
        assert (await review.after("out", False)).text == "out new"


def test_the_command_speaks_to_people(site):
    site.deploy(
        {
            "guard": hooking(site, "guard", deciding("deny", "\x1b[2Jno"), ["deny"], ["bash"]),
            "idle": site.plugin("idle", NO_RM),
        }
    )
    assert (
        site.run("hooks", "bash", status=0).stdout == "deny: the plugin guard denied this call: \\x1b[2Jno\n"
    )
    unhooked = site.run("hooks", "read", "-", "--result", "text", input='{"file_path": "a"}', status=0)
    assert unhooked.stdout == "allow\ntext\n"
    assert "idle" in unhooked.stderr and "hooks" in unhooked.stderr
    assert json.loads(site.run("hooks", "bash", "[1]", "--json", status=2).stdout)["decision"] == "deny"
