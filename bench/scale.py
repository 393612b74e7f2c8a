"""Ten times the usual size. Neither time nor memory may grow faster than the work."""

from functools import partial
from statistics import median

from bench.contenders import TEXTS, TOOLS_EACH
from bench.figures import Growth, in_turns
from bench.hosts import DSHGATE, HOSTS
from bench.packages import USUAL_FILES, Package
from bench.standing import READY, USUAL_PLUGINS, gateway_memory


def _growth(case, measure, sizes, rounds, unit="ms", warm_up=0):
    """`sizes` holds the arguments of `measure` at the usual size and at the larger."""
    turns = {number: partial(measure, *size) for number, size in enumerate(sizes)}
    return Growth(case, *in_turns(turns, rounds, warm_up).values(), unit)


def _warm(host, repeats, text, tool, at_once):
    return median(host.echo(text, tool, at_once) for _ in range(repeats))


def plugins(stage):
    """500 plugins with 5,000 tools."""
    sizes = [(stage.another(str(count)), count) for count in (USUAL_PLUGINS, 10 * USUAL_PLUGINS)]
    sites, label = [(site,) for site, _ in sizes], f"50 to 500 plugins of {TOOLS_EACH} tools"

    def pin(site, count):
        site.write_policy(site.fleet(count))
        return site.timed([DSHGATE, "pin"])[0]

    yield _growth(f"{label}: pin", pin, sizes, 1)
    for name, ready in READY.items():
        yield _growth(f"{label}: ready, {name}", ready, sizes, 3)
    call = [DSHGATE, "call", "echo0", '{"text": ""}']
    yield _growth(f"{label}: dshgate call", lambda site: site.timed(call)[0], sites, 3)
    for name, start in HOSTS.items():
        yield _growth(f"{label}: memory, {name}", partial(gateway_memory, start), sites, 1, "MiB")
        with start(*sites[0]) as usual, start(*sites[1]) as large:
            hosts = [(host, 200, "hello", "echo0", 1) for host in (usual, large)]
            yield _growth(f"{label}: warm call, {name}", _warm, hosts, 5, warm_up=2)


def files(stage):
    """A package of 100,000 files."""
    sizes = [(Package(stage, count),) for count in (USUAL_FILES, 10 * USUAL_FILES)]
    label = "10,000 to 100,000 files"
    yield _growth(f"{label}: pin", Package.pin, sizes, 1)
    yield Growth(f"{label}: peak memory of pin", *([package.pin_memory] for (package,) in sizes), "MiB")
    yield _growth(f"{label}: launch check", Package.check, sizes, 7, warm_up=1)


def _peak_memory(start, stage, *calls):
    with start(stage) as host:
        _warm(host, *calls)
        return host.peak_memory()


def load(stage):
    """Arguments and results of 1 MiB, and 200 calls at once."""
    stage.deploy({"echo": stage.echo_entry()})
    large = TEXTS["1 MiB"]
    cases = {
        "0.1 to 1 MiB each way": [(5, text, "echo", 1) for text in (large[: len(large) // 10], large)],
        "20 to 200 calls at once": [(5, "hello", "echo", at_once) for at_once in (20, 200)],
    }
    for label, sizes in cases.items():
        for name, start in HOSTS.items():
            with start(stage) as host:
                yield _growth(f"{label}: time, {name}", partial(_warm, host), sizes, 7, warm_up=2)
            yield _growth(
                f"{label}: peak memory, {name}", partial(_peak_memory, start, stage), sizes, 1, "MiB"
            )
