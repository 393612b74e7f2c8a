"""What hooks cost: ten slow guards against one, and a call that no plugin hooks.

Run `python -m bench.hooks` from the repository's root, or import `measure`.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from dshgate.gateway.runtime.messages import Caller
from tests.support.site import Site

GUARDS = 10
WAIT_MS = 50
CALLER = Caller("bench")

# Each guard counts the bytes that its channel has received, which any message at all would raise.
GUARD = f"""
ctx.on('tools/pre-execute', async (exec, next) => {{
  if (exec.name === 'one' || exec.name === 'all') await sleep({WAIT_MS})
  return next()
}})
const channel = process._getActiveHandles().find(handle => handle._handle?.fd === 3)
tool('received', () => channel.bytesRead)
"""


def measure(rounds=20, unhooked_calls=2000):
    """Median verdict times, and the bytes that unhooked calls sent to the guards' sidecars."""
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder).resolve())
        plugins = {"echo": site.plugin("echo", "tool('echo', () => 'hi')")}
        for number in range(GUARDS):
            hooks = {"tools": ["all", "one", "instant"] if number == 0 else ["all"], "may": ["deny"]}
            plugins[f"guard{number}"] = site.plugin("guard", GUARD, hooks=hooks, prefix=f"g{number}_")
        site.deploy(plugins)
        return uvloop.run(_measure(site, rounds, unhooked_calls))


async def _measure(site, rounds, unhooked_calls):
    async with site.gateway() as gateway:
        await _verdict_ms(gateway, "all", 2)
        one, ten = [await _verdict_ms(gateway, name, rounds) for name in ("one", "all")]
        instant = await _verdict_ms(gateway, "instant", rounds * 50)
        await _received(gateway)  # the last abandoned calls are still on their way
        first, second = await _received(gateway), await _received(gateway)
        unhooked = await _verdict_ms(gateway, "files_ls", unhooked_calls)
        for _ in range(unhooked_calls):
            assert (await gateway.call("echo", {}, CALLER)).ok
        third = await _received(gateway)
    return {
        "one_guard_ms": one,
        "ten_guards_ms": ten,
        "ten_to_one": ten / one,
        "instant_guard_ms": instant,
        "unhooked_verdict_ms": unhooked,
        "unhooked_bytes_to_guards": (third - second) - (second - first),  # less what the asking itself takes
    }


async def _verdict_ms(gateway, name, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        review = await gateway.hooks.before(name, {}, CALLER)
        times.append(time.perf_counter() - start)
        assert review.decision == "allow", review.reason
        review.abandon()
    return statistics.median(times) * 1000


async def _received(gateway):
    return sum([int((await gateway.call(f"g{n}_received", {}, CALLER)).text) for n in range(GUARDS)])


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
