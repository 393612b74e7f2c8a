"""What a call costs: to a sleeping plugin, to a running one, and as a command of its own."""

import json
import sys
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from bench.contenders import PROGRAMS, TEXTS
from bench.figures import Comparison, expect, in_turns
from bench.hosts import DSHGATE, HOSTS, HologramWithoutVault, Mcp

_IDLE_SECONDS = 0.1  # between a host's start and its first call
WARM_CASES = {  # the text, how many calls are made at once, and how many times in each turn
    "small": (TEXTS["small"], 1, 200),
    "1 MiB": (TEXTS["1 MiB"], 1, 3),
    "200 at once": (TEXTS["small"], 200, 1),
}


def _first_call(start, stage, text):
    """In a gateway of its own, which has launched nothing yet."""
    with start(stage) as host:
        host.tools()
        time.sleep(_IDLE_SECONDS)
        return host.echo(text)


def first(stage):
    """The first call to a sleeping plugin, with the gateway running."""
    stage.deploy({"echo": stage.echo_entry()})
    for size, text in TEXTS.items():
        is_usual = size == "small"
        turns = {name: partial(_first_call, start, stage, text) for name, start in HOSTS.items()}
        turns["Cordis"] = partial(stage.first_result, stage.cordis, text)
        if is_usual:
            turns["dsh"] = partial(stage.first_result, stage.dsh, text)
        times = in_turns(turns, 9 if is_usual else 5)
        for name in HOSTS:
            case = f"First call, {name}, {size}"
            yield Comparison(case, times[name], "plain Cordis", times["Cordis"], 1)
            if is_usual:
                yield Comparison(case, times[name], "dsh's boot", times["dsh"], 10)


def warm(stage):
    """A call to a running plugin, with the policy and the audit log on."""
    stage.deploy({"echo": stage.echo_entry()})

    def turn(host, text, at_once, repeats):
        return median(host.echo(text, at_once=at_once) for _ in range(repeats))

    with ExitStack() as stack:
        hosts = {name: stack.enter_context(host(stage)) for name, host in HOSTS.items()}
        hosts["FastMCP"] = stack.enter_context(Mcp(stage, stage.fastmcp))
        floor = {"HA with no vault to ask": stack.enter_context(HologramWithoutVault(stage))}
        for label, case in WARM_CASES.items():
            contenders = hosts | (floor if label == "small" else {})
            times = in_turns({name: partial(turn, host, *case) for name, host in contenders.items()}, 15, 3)
            theirs = times.pop("FastMCP")
            for name, ours in times.items():
                wanted = 6 if label == "small" and name in HOSTS else None
                yield Comparison(f"Warm call, {name}, {label}", ours, "FastMCP proxy", theirs, wanted)


def cli(stage):
    """`dshgate call`, from the start of its process to the end."""
    stage.deploy({"echo": stage.echo_entry()})
    srt = [*stage.srt(), *stage.cordis]

    def ours(text):
        taken, output = stage.timed([DSHGATE, "call", "echo", "-"], json.dumps({"text": text}).encode())
        expect(output.decode(), f"{text}\n")
        return taken

    def theirs(text, argv=srt):
        request = {"id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": {"text": text}}}
        taken, output = stage.timed(argv, f"{json.dumps(request)}\n".encode())
        expect(json.loads(output)["result"]["content"][0]["text"], text)
        return taken

    floor = partial(theirs, TEXTS["small"], [sys.executable, PROGRAMS / "floor.py", *stage.cordis])

    for size, text in TEXTS.items():
        turns = {"ours": partial(ours, text), "srt": partial(theirs, text)}
        times = in_turns(turns | ({"floor": floor} if size == "small" else {}), 21)
        yield Comparison(f"dshgate call, {size}", times["ours"], "srt CLI", times["srt"], 1.5)
        if "floor" in times:
            yield Comparison("Its floor: the libraries, then Cordis", times["floor"], "srt CLI", times["srt"])
