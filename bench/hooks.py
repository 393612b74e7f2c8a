"""What hooks cost: ten slow guards against one, and a call that no plugin hooks."""

from functools import partial
from statistics import median

from bench.figures import Growth, expect, in_turns
from bench.hosts import HOSTS

GUARDS = 10
WAIT_MS = 50
UNHOOKED, ONE_SLOW, TEN_SLOW, ONE_QUICK = "echo", "echo_1", "echo_2", "echo_3"

GUARD = f"""
const seen = new Set()
ctx.on('tools/pre-execute', async (exec, next) => {{
  if (exec.name.startsWith('echo')) seen.add(exec.name)
  if (['{ONE_SLOW}', '{TEN_SLOW}'].includes(exec.name)) await sleep({WAIT_MS})
  return next()
}})
tool('seen', () => [...seen].sort().join(' '))
"""


def _turn(host, tool, repeats):
    return median(host.echo("hello", tool) for _ in range(repeats))


def hooks(stage):
    """Calls that other plugins guard."""
    plugins = {"echo": stage.echo_entry(tools=4)}
    hooked = [[ONE_SLOW, TEN_SLOW, ONE_QUICK], *[[TEN_SLOW]] * (GUARDS - 1)]
    for number, tools in enumerate(hooked):
        grant = {"tools": tools, "may": ["deny"]}
        plugins[f"guard{number}"] = stage.plugin("guard", GUARD, hooks=grant, prefix=f"g{number}_")
    stage.deploy(plugins)
    for name, start in HOSTS.items():
        with start(stage) as host:
            repeats = {UNHOOKED: 200, ONE_QUICK: 200, ONE_SLOW: 1, TEN_SLOW: 1}
            times = in_turns(
                {tool: partial(_turn, host, tool, n) for tool, n in repeats.items()}, 7, warm_up=2
            )
            for number, tools in enumerate(hooked):
                expect(host.call(f"g{number}_seen", {}).split(), tools)
        yield Growth(
            f"{name} call: unhooked, then one quick guard", times[UNHOOKED], times[ONE_QUICK], most=None
        )
        yield Growth(
            f"{name} call: 1, then 10 guards of {WAIT_MS} ms", times[ONE_SLOW], times[TEN_SLOW], most=2
        )
