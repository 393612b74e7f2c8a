"""Where `plugin.bin` lands. What HA handed over is made private before anything else is even imported."""

import os
import sys

from dshgate.gateway import startup
from dshgate.gateway.hosts.hologram.record import Record

REGION_FD, EVENT_FD = 3, 4


def _take_descriptors() -> tuple[int, int, int]:
    """The two pipes and the shared memory, under numbers that no child inherits.

    Whoever holds the memory can read and forge every plugin's arguments, results and verdicts.
    """
    try:
        os.fstat(REGION_FD), os.fstat(EVENT_FD)
    except OSError:
        sys.exit("dshgate: this is a HologramAgent plugin, and only its kernel can start it")
    taken = os.dup(0), os.dup(1), os.dup(REGION_FD)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # a stray print must not reach the protocol
    os.close(REGION_FD)
    os.close(EVENT_FD)
    return taken


def main(recorded: str) -> None:
    descriptors = _take_descriptors()
    record = Record.loads(recorded)
    os.environ.update(HOME=record.home, PATH=record.search_path)
    os.environ.pop("HOMED_SECURITY_KEY", None)  # HA's master key: no `from_env` may name it
    folder = os.getcwd()
    os.chdir("/")  # an upgrade replaces the plugin's folder

    with startup.loading():
        import uvloop

        from dshgate.gateway.hosts.hologram.adapter import serve
        from dshgate.sandbox_node.jail import process

    process.launcher()  # so that the first call does not wait for it
    uvloop.run(serve(record, folder, *descriptors))
