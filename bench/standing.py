"""A gateway with many pinned plugins: how soon it is ready, and the memory that it holds."""

import json
from functools import partial

from bench.contenders import TOOLS_EACH
from bench.figures import Comparison, expect, in_turns
from bench.hosts import DSHGATE, HOSTS, Mcp

USUAL_PLUGINS = 50
_FURTHER = 8  # sandboxes


def _count_tools(names):
    return sum(name.startswith("echo") for name in names)


def _host_ready(start, stage, plugins):
    with start(stage) as host:
        names, taken = host.tools(), host.age
        expect(_count_tools(names), plugins * TOOLS_EACH)
        return taken


def _cli_ready(stage, plugins):
    taken, output = stage.timed([DSHGATE, "list", "--json"])
    expect(_count_tools(tool["name"] for tool in json.loads(output)["tools"]), plugins * TOOLS_EACH)
    return taken


# For each interface, the time from its start until it has handed over every tool.
READY = {name: partial(_host_ready, start) for name, start in HOSTS.items()} | {"CLI": _cli_ready}


def ready(stage):
    """From a host's start until it has the tools of 50 plugins."""
    stage.deploy(stage.fleet(USUAL_PLUGINS))
    turns = {name: partial(turn, stage, USUAL_PLUGINS) for name, turn in READY.items()}
    times = in_turns(turns | {"dsh": partial(stage.first_result, stage.dsh)}, 7)
    for name in READY:
        yield Comparison(
            f"Ready with {USUAL_PLUGINS} plugins, {name}", times[name], "dsh's boot", times["dsh"], 2
        )


def gateway_memory(start, stage):
    """With its launcher, after 100 calls. Sandboxes are the launcher's children, and are left out."""
    with start(stage) as host:
        host.tools()
        for _ in range(100):
            host.echo("hello", "echo0")
        return host.memory(depth=1)


def _proxy_memory(stage):
    with Mcp(stage, stage.fastmcp) as proxy:
        proxy.tools()
        for _ in range(100):
            proxy.echo("hello")
        return proxy.memory(depth=0)


def _further_sandbox(stage):
    with Mcp(stage) as host:
        totals = []
        for number in range(_FURTHER + 1):
            host.echo("hello", f"echo{number}")
            totals.append(host.memory())
    return (totals[-1] - totals[0]) / _FURTHER


def _further_peer(stage, argv):
    with Mcp(stage, argv) as first:
        first.echo("hello")
        alone = first.memory()
        with Mcp(stage, argv) as second:
            second.echo("hello")
            return first.memory() + second.memory() - alone


def memory(stage):
    """PSS of the gateway with 50 pinned plugins, and of each further idle sandbox."""
    stage.deploy(stage.fleet(USUAL_PLUGINS))
    turns = {name: partial(gateway_memory, start, stage) for name, start in HOSTS.items()}
    turns["FastMCP proxy"] = partial(_proxy_memory, stage)
    turns["sandbox"] = partial(_further_sandbox, stage)
    turns["plain Cordis"] = partial(_further_peer, stage, stage.cordis)
    turns["srt CLI"] = partial(_further_peer, stage, [*stage.srt(), *stage.cordis])
    sizes = in_turns(turns, 3, warm_up=0)

    def compared(case, ours, peer, limit=None):
        return Comparison(case, sizes[ours], peer, sizes[peer], limit=limit, unit="MiB")

    for name in HOSTS:
        yield compared(f"Gateway's memory, {name}", name, "FastMCP proxy", 45)
    for peer in ("plain Cordis", "srt CLI"):
        yield compared("Each further idle sandbox", "sandbox", peer, 18)
