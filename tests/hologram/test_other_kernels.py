"""Kernels that are poorer, stricter or slower than the usual one, in ways that the protocol allows."""

import asyncio
from contextlib import closing

import pytest

from dshgate.gateway.errors import CallFailed
from dshgate.gateway.hosts.hologram import stages
from dshgate.gateway.hosts.hologram.memory import read_superblock
from dshgate.gateway.hosts.hologram.segment import Field, Segment
from tests.hologram.kernel import Refusal
from tests.hologram.kernel.region import Region
from tests.hologram.support import ECHO, ask, bundle, failure, installed, running
from tests.hologram.test_stages import command, guard, rewriter
from tests.support.site import eventually

OPTIONAL = ("settings.", "secrets.", "plugin.", "io.")


@pytest.mark.parametrize(
    "options",
    [
        {"lacks": OPTIONAL, "terse": True},
        {"voids": OPTIONAL, "terse": True, "generation": 2},
        {"lacks": ["secrets.fill"], "wrapper": ["env", "-i"], "shuffle": True},
    ],
    ids=["errors", "empty answers", "no environment"],
)
def test_tools_guards_and_the_vault_need_only_the_core_methods(site, options):
    site.deploy({"p": site.plugin("p", ECHO), "guard": guard(site)})
    with running(site, **options) as ha:
        ha.vault["sec_a"] = "value-of-a"
        for text in ("密", "x" * 100_000):
            assert ha.run_tool("dsh_echo", {"text": text}) == text
        assert "host: [vault]" in ha.run_tool("dsh_echo", {"text": "@{sec_a}"})
        allowed, denied = ha.run_batch([command("ls"), command("rm a")])
        assert "ran ls" in allowed and "nothing is removed" in denied


def test_a_refused_reload_leaves_the_new_policy_in_force_and_says_so(site):
    site.deploy({"p": site.plugin("p", ECHO), "guard": guard(site)})
    with running(site, lacks=["plugin."]) as ha:
        site.plugin("p", ECHO.replace("text", "words"))
        site.run("update", "p", status=0)
        eventually(lambda: "did not accept the reload" in ha.log)
        assert "did not accept the reload" in ha.invoke("dshgate_status", {})
        assert ha.invoke("dsh_echo", {"words": "new"}) == "new"
        assert "invalid arguments" in failure(ha.invoke("dsh_echo", {"words": 1}))
        assert "nothing is removed" in ha.run_tool(*command("rm a"))
        assert (ha.starts, ha.requests.count("plugin.reloadOne")) == (1, 1)


def test_a_workspace_may_lie_in_the_plugins_own_data_folder(site):
    own = site.root / "hologram/plugin_data/dshplgadapter"
    (own / "workspace").mkdir(parents=True)
    source = site.plugin("p", "tool('list', () => fs.readdirSync('.'))")
    places = {"inside": own / "workspace", "whole": own, "all": own.parent}
    plugins = {name: source | {"prefix": f"{name}_", "files": {"write": [at]}} for name, at in places.items()}
    site.deploy(plugins, workspace=own / "workspace")
    with running(site) as ha:
        assert [name for name in ha.tools if name.startswith("dsh_")] == ["dsh_inside_list"]
        assert ask(ha, "dsh_inside_list") == []


def test_a_refused_lock_is_asked_for_again_and_nothing_is_written_without_it(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha:
        lock, refusals = ha.stagehand.lock, [1, 2]

        def reluctant(who):
            if refusals and refusals.pop():
                raise Refusal("not now")
            lock(who)

        ha.stagehand.lock = reluctant
        assert "nothing is removed" in ha.run_tool(*command("rm a"))
        refusals += [1] * (len(stages.LOCK_PAUSES) + 1)
        assert "nothing is removed" in ha.run_batch([command("rm b")])[0]
        assert "post_action went unchecked" in ha.log and not ha.executed


def test_a_denied_call_is_judged_again_whatever_the_kernel_gives_as_seq(site):
    site.deploy({"guard": guard(site)})
    with running(site) as ha:
        request = ha.process.request
        ha.process.request = lambda method, params=None: request(method, params and params | {"seq": 1})
        for _ in range(2):
            assert "nothing is removed" in ha.run_tool(*command("rm a"), call_id="call_0")


def test_a_call_that_cannot_be_read_is_neither_run_nor_shown(site):
    site.deploy({"rewriter": rewriter(site)})
    with installed(site, bundle(site)) as ha:
        ha.start()
        # Go reads and writes JSON that is nested deeper than Python's parsers take.
        calls = b'[{"name":"cmd_run","arguments":{"x":%b%b}}]' % (b"[" * 2000, b"]" * 2000)

        def outcome(stage, **context):
            context["phase"] = stage
            ha.stagehand.enter(context)
            ha.stagehand.lock("neighbour")
            ha.region.segment.append("tool_calls", calls)
            ha.stagehand.release("neighbour")
            ha.process.request("stage.invoke", {"stage": stage, "seq": ha.region.segment.seq}).exception(30)
            ha.stagehand.lock("neighbour")
            ha.region.segment.append("tool_calls", None)
            ha.stagehand.release("neighbour")
            ha.stagehand.leave()
            return context

        assert "withholds" in str(outcome("after_toolcall", tool_results=[{"result": "hunter2"}]))
        for policy in (site.policy.read_text(), "plugins: ["):
            site.policy.write_text(policy)
            ha.reload()
            assert "could not check" in outcome("post_action")["response"]
            assert "denied this call" in outcome("before_toolcall")["response"]


def test_a_call_is_answered_before_the_kernel_would_release_its_frame(site):
    site.deploy({"p": site.plugin("p", ECHO, limits={"timeout": 1}), "guard": guard(site, "echo")})
    with running(site) as ha:
        assert "as long as HologramAgent waits" in failure(ha.invoke("dsh_echo", {"text": "hang"}))


class Bench:
    """The stages alone, with a step that never ends and a lock that the test grants."""

    def __init__(self, region):
        self.locks, self.unlocks, self.phases = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        self.written = region.segment
        self.stages = stages.Stages(self, Segment(region.bytes, read_superblock(region.bytes)[0]))
        self.stages.steps = dict.fromkeys(["before_toolcall", "post_action"], (self.hang,))

    def tell(self, method):
        reply = asyncio.get_running_loop().create_future()
        if method == "stage.lock":
            self.locks.put_nowait(reply)
        else:
            self.unlocks.put_nowait(reply.set_result(None))
        return reply

    async def hang(self, segment):
        self.phases.put_nowait(segment.text(Field.PHASE))
        await asyncio.Event().wait()

    def begin(self, stage):
        self.written.write_out({"phase": stage})
        return asyncio.create_task(self.stages.invoke(1, {"stage": stage, "seq": self.written.seq}))


@pytest.fixture
def bench():
    with closing(Region(2, 4096)) as region:
        yield Bench(region)


async def soon(queue):
    return await asyncio.wait_for(queue.get(), 10)


@pytest.mark.parametrize("in_time", [True, False])
async def test_a_stage_ends_at_its_own_deadline_and_gives_a_late_lock_back(bench, monkeypatch, in_time):
    monkeypatch.setattr(stages, "STAGE_SECONDS", 1)
    stage = bench.begin("before_toolcall")
    if not in_time:
        await asyncio.wait([stage], timeout=10)
    (await soon(bench.locks)).set_result(None)
    await soon(bench.unlocks)
    with pytest.raises(CallFailed, match="not finished in"):
        await stage
    assert bench.phases.qsize() == in_time


async def test_the_stage_that_follows_a_cancelled_one_is_checked(bench):
    running = []
    for name in ("before_toolcall", "post_action"):
        running.append(bench.begin(name))  # the kernel moves on before the cancelled task has run again
        (await soon(bench.locks)).set_result(None)
        assert await soon(bench.phases) == name
        running[-1].cancel()
    await asyncio.wait(running)
