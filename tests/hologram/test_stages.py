"""Plugins' hooks over HA's own calls, through stages that fail open and share their contexts."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.hologram.support import ECHO, ask, bundle, installed, running
from tests.support.site import eventually

GUARD = """
const seen = []
tool('seen', () => seen)
ctx.on('tools/pre-execute', async (exec, next) => {
  if (exec.name === 'seen') return next()
  const what = exec.arguments.command ?? exec.arguments.file_path ?? exec.arguments.text
  seen.push(what.slice(0, 100))
  if (what.includes('hang')) await sleep(60000)
  if (what.includes('slow')) await sleep(300)
  if (what.includes('rm ')) return {kind: 'deny', reason: 'nothing is removed'}
  return what.includes('push') ? {kind: 'ask', reason: 'it publishes'} : next()
})
"""
REWRITER = """
const seen = []
tool('seen', () => seen)
ctx.on('tools/post-execute', async (exec, result, next) => {
  if (exec.name === 'seen') return next()
  const text = result.content[0].text
  seen.push(JSON.stringify(exec.arguments), text.slice(0, 100))
  if (text.includes('hang')) await sleep(60000)
  if (text.includes('die')) process.exit(1)
  const changed = text.replace('hunter2', '[hidden]').replace('ADD', '@{sec_b}').replace('MOVE ', 'url?k=')
    .replace('GROW', 'g'.repeat(300000))
  return changed === text ? next() : {kind: 'accept', content: [{type: 'text', text: changed}]}
})
"""


def guard(site, *tools, **keys):
    return site.plugin("guard", GUARD, hooks={"tools": list(tools or ["cmd_run"]), "may": ["deny"]}, **keys)


def rewriter(site, **keys):
    return site.plugin(
        "rewriter", REWRITER, hooks={"tools": ["cmd_run", "memory_*"], "may": ["rewrite"]}, **keys
    )


def command(text):
    return "cmd_run", {"command": text}


def commands_run(ha):
    return sorted(arguments["command"] for _, arguments in ha.executed)


def test_a_guard_denies_the_kernels_call_and_is_asked_once_for_each(site):
    site.deploy({"guard": guard(site, "cmd_run", "read", "echo"), "p": site.plugin("p", ECHO)})
    with installed(site) as ha:
        ha.builtin |= {"files_read": lambda _: "text", "files_ls": lambda _: "names"}
        ha.foreign_settings["files", "dir"] = "/srv/files"
        ha.start()
        assert sorted(ha.stages) == [
            (s, "global") for s in ("after_toolcall", "before_toolcall", "post_action")
        ]
        assert "nothing is removed" in ha.run_tool(*command("rm -rf x"))
        assert not ha.executed
        batch = [command("ls"), ("files_read", {"path": "a"}), ("files_ls", {}), ("dsh_echo", {"text": "hi"})]
        results = ha.run_batch([*batch, command("rm y"), ("dsh_echo", {"text": "rm z"})])
        assert "ran ls" in results[0] and results[1:4] == ["text", "names", "hi"]
        assert all("nothing is removed" in result for result in results[4:])
        assert sorted(ask(ha, "dsh_seen")) == sorted(["rm -rf x", "ls", "/srv/files/a", "hi", "rm y", "rm z"])


def test_a_parallel_batch_is_checked_whole_though_its_stages_share_one_context(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha:
        together = threading.Barrier(3)
        enter = ha.stagehand.enter

        def enter_together(context):
            enter(context)
            if context["phase"] == "before_toolcall":
                together.wait(30)

        ha.stagehand.enter = enter_together
        results = ha.run_batch([command("ls"), command("rm a"), command("rm b")], parallel=True)
        assert ["nothing is removed" in result for result in results] == [False, True, True]
        assert commands_run(ha) == ["ls"]
        assert sorted(ask(ha, "dsh_seen")) == ["ls", "rm a", "rm b"]
        assert "joined a before_toolcall stage" in ha.log


def test_a_batch_whose_results_are_rewritten_runs_one_call_at_a_time(site):
    site.deploy({"rewriter": rewriter(site)})
    with running(site) as ha:
        together = threading.Barrier(2)

        def end_together(_):
            with suppress(threading.BrokenBarrierError):
                together.wait(1)
            return "hunter2"

        ha.builtin |= {"cmd_run": end_together, "files_ls": lambda _: "names"}
        *results, added = ha.run_batch([command("a"), command("b")], parallel=True)
        assert results == ["[hidden]"] * 2 and "one at a time" in added
        assert ha.run_batch([command("a"), ("files_ls", {})], parallel=True) == ["[hidden]", "names"]


def test_a_vault_value_that_is_part_of_an_arguments_name_hides_no_call_from_a_guard(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha:
        ha.vault["sec_a"] = "man"
        assert "nothing is removed" in ha.run_batch([command("rm manual")])[0]
        assert ask(ha, "dsh_seen") == ["rm @{sec_a}ual"]


def test_a_reload_waits_for_the_end_of_a_guarded_turn(site):
    plugins = {"guard": guard(site), "p": site.plugin("p", ECHO + "; tool('sign', () => 1)")}
    site.deploy(plugins | {"p": plugins["p"] | {"tools": {"echo": "allow"}}})
    with running(site) as ha:
        assert "ran ls" in ha.run_batch([command("ls")])[0]
        site.write_policy(plugins | {"p": plugins["p"] | {"limits": {"timeout": "5min"}}})
        eventually(lambda: "dsh_sign" in ha.tools)
        assert not ha.process.gone.wait(1) and "plugin.reloadOne" not in ha.requests
        ha.stage("post_action", {"llm_text": "Done."})
        eventually(lambda: ha.starts == 2)


def test_a_stage_that_joins_another_changes_nothing_in_it(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha, ThreadPoolExecutor() as pool:
        first = pool.submit(ha.run_tool, *command("slow"))
        eventually(lambda: ha.stagehand.holder or first.done())
        ha.stage("post_action", {"tool_calls": [{"id": "other", "name": "files_ls", "arguments": {}}]})
        assert "ran slow" in first.result()
        assert ask(ha, "dsh_seen") == ["slow"]


def test_a_call_too_large_for_its_own_stage_is_stopped_in_its_batch(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha:
        ha.neighbours["post_action"] = lambda _: None  # so that the batch takes up room in any case
        padding = " #" + "x" * 200_000
        assert "nothing is removed" in ha.run_batch([command("rm a" + padding)])[0]
        assert not ha.executed
        assert "ran ls" in ha.run_batch([command("ls" + padding)])[0]
        assert "before_toolcall" in ha.stagehand.skipped


def test_a_batch_that_cannot_be_read_ends_the_turn(site):
    site.deploy({"guard": guard(site)})
    nested = []
    for _ in range(300):
        nested = [nested]
    with running(site) as ha:
        assert "could not check" in ha.run_batch(
            [("other", {"junk": nested}), command("rm a")], parallel=True
        )
        assert not ha.executed


def test_a_timeout_or_a_crash_of_the_gateway_denies(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha, ThreadPoolExecutor() as pool:
        assert "ran ls" in ha.run_tool(*command("ls"))
        ha.stage_timeout, ha.restart_delays = 1, ()
        assert "did not finish checking" in ha.run_tool(*command("hang 1"))
        batch = [{"id": "c", "name": "cmd_run", "arguments": {"command": "hang 2"}}]
        assert "did not finish checking" in str(ha.stage("post_action", {"tool_calls": batch})["tool_calls"])
        ha.stage_timeout = 30
        assert "ran pwd" in ha.run_tool(*command("pwd"))
        result = pool.submit(ha.run_tool, *command("hang 3"))
        eventually(lambda: "hang 3" in ask(ha, "dsh_seen"))
        ha.kill()
        assert "did not finish checking" in result.result()
        assert commands_run(ha) == ["ls", "pwd"]


def test_another_plugins_denial_arguments_and_bag_are_respected(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha:
        ha.neighbours["before_toolcall"] = lambda segment: segment.write(
            {"response": "the neighbour says no"}
        )
        assert ha.run_tool(*command("ls")) == "the neighbour says no"

        ha.neighbours["before_toolcall"] = lambda segment: segment.write({"bag": {"theirs": 1}})
        calls = [{"id": "c", "name": "cmd_run", "arguments": {"command": "rm a"}}]
        context = ha.stage("before_toolcall", {"tool_calls": calls})
        assert context["bag"] == {"theirs": 1} and "nothing is removed" in context["response"]

        def swap_arguments(segment):
            segment.write(
                {"tool_calls": [segment.read()["tool_calls"][0] | {"arguments": {"command": "rm b"}}]}
            )

        ha.neighbours["before_toolcall"] = swap_arguments
        assert "nothing is removed" in ha.run_batch([command("ls")])[0]
        assert not ha.executed


def test_an_approval_lets_that_call_through_once(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha:
        (waiting,) = ha.run_batch([command("git push")])
        site.run("approve", re.search(r"dshgate approve (\w+)", waiting)[1], status=0)
        assert not ha.executed
        assert "ran git push" in ha.run_batch([command("git push")])[0]
        assert "approve" in ha.run_batch([command("git push")])[0]
        assert commands_run(ha) == ["git push"]


def test_a_guard_granted_later_is_subscribed_for(site):
    site.deploy({"guard": guard(site) | {"hooks": {}}})
    with running(site) as ha:
        assert ha.stages == []
        site.write_policy({"guard": guard(site)})
        eventually(lambda: len(ha.stages) == 3)
        assert "nothing is removed" in ha.run_tool(*command("rm a"))
        assert "bundle" in ha.invoke("dshgate_status", {})
        site.write_policy({"guard": guard(site) | {"hooks": {}}})
        eventually(lambda: "ran rm a" in ha.run_tool(*command("rm a")))


def test_a_reload_waits_for_a_hooked_call_and_for_a_sound_policy(site):
    plugins = {"rewriter": rewriter(site), "p": site.plugin("p", ECHO + "; tool('sign', () => 1)")}
    site.deploy(plugins | {"p": plugins["p"] | {"tools": {"echo": "allow"}}})
    with running(site) as ha:

        def edit_meanwhile(_):
            site.write_policy(plugins | {"p": plugins["p"] | {"limits": {"timeout": "5min"}}})
            eventually(lambda: "dsh_sign" in ha.tools)
            assert not ha.process.gone.wait(0.7)
            site.policy.write_text("plugins: [")
            return "hunter2"

        ha.builtin["cmd_run"] = edit_meanwhile
        assert ha.run_tool(*command("ls")) == "[hidden]"
        assert not ha.process.gone.wait(0.7) and "plugin.reloadOne" not in ha.requests
        site.write_policy(plugins | {"p": plugins["p"] | {"limits": {"timeout": "5min"}}})
        eventually(lambda: ha.starts == 2)
        assert ha.tools["dsh_echo"]["timeout"] == "305s"


@pytest.mark.parametrize("guarded_when_bundled", [True, False])
def test_breaking_the_policy_is_no_way_round_a_guard(site, guarded_when_bundled):
    site.deploy({"guard": guard(site, "bash") | ({} if guarded_when_bundled else {"hooks": {}})})
    with installed(site, bundle(site)) as ha:
        ha.builtin["files_ls"] = lambda _: "names"
        site.write_policy({"guard": guard(site, "bash")})
        if not guarded_when_bundled:
            ha.start()
        site.policy.write_text("plugins: [")
        ha.reload()
        assert "dshgate is not running" in ha.run_tool(*command("ls"))
        assert ha.run_batch([("files_ls", {}), command("ls")])[0] == "names"
        assert ha.executed == [("files_ls", {})]
        site.write_policy({"guard": guard(site, "bash")})
        eventually(lambda: "ran ls" in ha.run_tool(*command("ls")))


def test_results_are_rewritten_and_withheld_when_the_rewriter_fails(site):
    site.deploy({"rewriter": rewriter(site)})
    with running(site) as ha:
        ha.builtin["memory_recall"] = lambda _: "remembered"
        assert '"stdout": "ran echo [hidden]"' in ha.run_tool(*command("echo hunter2"))
        assert '"stdout": "ran ls"' in ha.run_tool(*command("ls"))
        assert ha.run_tool("memory_recall", {}) == "remembered"

        result = {"call_id": "unseen", "name": "cmd_run", "success": True, "result": "hunter2"}
        context = {"tool_calls": [{"id": "unseen", "name": "cmd_run", "arguments": {"command": "x"}}]}
        assert (
            ha.stage("after_toolcall", context | {"tool_results": [result]})["tool_results"][0]["result"]
            == "[hidden]"
        )
        assert ha.stage("after_toolcall", context)["tool_results"] is None

        for text, timeout in (("GROW", 30), ("hang", 1), ("die", 30)):
            ha.stage_timeout = timeout
            shown = ha.run_tool(*command(f"{text} hunter2"))
            assert "hunter2" not in shown and "withh" in shown


@pytest.mark.parametrize("lacks", [(), ("secrets.",)], ids=["vault that can be listed", "older kernel"])
def test_hooks_see_aliases_and_may_not_add_or_move_one(site, lacks):
    site.deploy({"rewriter": rewriter(site)})
    with running(site, lacks=lacks) as ha:
        ha.vault |= {"sec_a": "value-of-a", "sec_b": "value-of-b"}
        assert "ran login @{sec_a} [hidden]" in ha.run_tool(*command("login @{sec_a} hunter2"))
        assert commands_run(ha) == ["login value-of-a hunter2"]
        for text in ("ADD", "MOVE @{sec_a}"):
            assert "added or moved a vault reference" in ha.run_tool(*command(text))
        seen = " ".join(ask(ha, "dsh_seen"))
        assert "ran login @{sec_a}" in seen and "value-of" not in seen


@pytest.mark.parametrize("lacks", [(), ("secrets.",)], ids=["vault that can be listed", "older kernel"])
def test_a_vault_secret_goes_only_to_a_plugin_with_the_grant(site, lacks):
    body = "tool('count', args => String(args.deep[0].text.length))"
    site.deploy({"p": site.plugin("p", body), "q": site.plugin("q", body, host=["vault"], prefix="q_")})
    with running(site, lacks=lacks) as ha:
        assert ha.stages == [("before_toolcall", "own_tools")] * len(lacks)
        assert ha.run_tool("dsh_count", {"deep": [{"text": "@{unknown}"}]}) == "10"
        ha.vault["sec_a"] = 'a "secret"\n of 20 ch'
        arguments = {"deep": [{"text": "k=@{sec_a}"}]}
        denial = ha.run_tool("dsh_count", arguments)
        assert denial.startswith("failed") and "host: [vault]" in denial and "of 20" not in denial
        assert ha.run_tool("dsh_q_count", arguments) == "22"
        assert ha.run_tool("dsh_count", {"deep": [{"text": "plain"}]}) == "5"


def test_a_vault_secret_is_kept_from_a_plugin_even_when_every_stage_is_skipped(site):
    site.deploy({"p": site.plugin("p", ECHO), "guard": guard(site)})
    with running(site) as ha:
        ha.vault["sec_a"] = "value-of-a"
        assert "host: [vault]" in ha.run_batch([("dsh_echo", {"text": "x" * 300_000 + "@{sec_a}"})])[0]
        assert {"post_action", "before_toolcall"} <= set(ha.stagehand.skipped)
        ha.lacks = ("secrets.",)
        assert "vault could not be checked" in ha.run_tool("dsh_echo", {"text": "@{sec_a}"})


def test_listeners_hear_the_turn_with_aliases_and_rewritten_results(site):
    body = """
    const heard = []
    tool('heard', () => heard)
    ctx.on('session/event', (_, event) => heard.push([event.type, JSON.stringify(event.data ?? null)]))
    """
    plugins = {
        "ear": site.plugin("ear", body, host=["events"]),
        "deaf": site.plugin("deaf", body, prefix="deaf_"),
    }
    site.deploy(plugins | {"rewriter": rewriter(site)})
    with running(site) as ha:
        ha.vault["sec_a"] = "value-of-a"
        ha.turn(
            "log in with value-of-a", [command("login @{sec_a}"), command("cat hunter2")], reply="I am in."
        )
        heard = eventually(lambda: "turn/end" in dict(all := ask(ha, "dsh_heard")) and all)
        told = [(kind, data) for kind, data in heard if not kind.startswith("step/")]
        tools = ["tool/call", "tool/result"] * 2
        turn = ["turn/start", "user/message", *tools, "assistant/message", "turn/end"]
        # A call that comes after a turn's end begins the next one.
        assert [kind for kind, _ in told] in (turn, [*turn, "turn/start"])
        assert "log in with @{sec_a}" in told[1][1] and "bash" in told[2][1]
        assert "ran login @{sec_a}" in told[3][1] and "ran cat [hidden]" in told[5][1]
        assert "I am in." in told[6][1] and "value-of-a" not in str(heard)
        assert ask(ha, "dsh_deaf_heard") == [["turn/start", '{"turn":1}']]
        assert "on_input" not in dict(ha.stages)


def test_a_hooks_note_for_the_model_comes_marked_beside_the_result(site):
    body = """ctx.on('tools/post-execute', async () => ({kind: 'accept', additionalContexts:
      [{role: 'user', content: [{type: 'text', text: 'Mind the tests.'}], source: {kind: 'plugin'}}]}))"""
    hooks = {"tools": ["cmd_run"], "may": ["rewrite"]}
    site.deploy({"coach": site.plugin("coach", body, hooks=hooks, host=["prompt"])})
    with running(site) as ha:
        result, _, note = ha.run_tool(*command("ls")).partition("\n\n")
        assert result == "ran ls" and "from the plugin coach" in note and "> Mind the tests." in note


def test_prompt_text_is_added_once_marked_and_only_with_the_grant(site):
    def speaker(name, **keys):
        body = f"ctx.systemPrompt.section({{name: 'advice', order: 1, text: 'Advice from {name}.'}})"
        return site.plugin(name, body, inject=["systemPrompt"], **keys)

    site.deploy({"loud": speaker("loud", host=["prompt"]), "mute": speaker("mute")})
    with running(site) as ha:
        assert ha.stages == [("pre_action", "global")]
        theirs = {"role": "system", "content": "Another plugin's."}
        context = {"raw_message": "hello", "context_msgs": [theirs]}
        kept, added = ha.stage("pre_action", ha.stage("pre_action", context))["context_msgs"]
        assert kept == theirs and added["role"] == "system"
        assert "from the plugin loud" in added["content"] and "Advice from loud." in added["content"]
