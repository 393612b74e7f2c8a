"""The egress process. It parses what plugins and servers send, so it holds nothing of the host's."""

import asyncio
import os
import resource
import socket
from typing import TYPE_CHECKING, Any, cast

import uvloop

from dshgate.gateway.egress.channel import Channel, Message
from dshgate.gateway.egress.station import Station
from dshgate.sandbox_node.jail import kernel, landlock

if TYPE_CHECKING:
    from dshgate.sandbox_node.jail.spec import Spec


class Server:
    def __init__(self) -> None:
        self._stations: dict[int, Station] = {}
        # Not a return: that would wait for resolver threads, and nothing may outlive the gateway.
        self._channel = Channel(socket.socket(fileno=0), self._obey, lambda: os._exit(0))
        asyncio.get_running_loop().set_exception_handler(self._report_fault)
        self._channel.send({"do": "awake"})

    def _obey(self, order: Message, descriptors: list[int]) -> None:
        link = order["link"]
        match order["do"]:
            case "open":
                self._stations[link] = Station(self._channel, order, descriptors)
            case "socket":
                self._stations[link].lend(*descriptors)
            case "close":
                self._stations.pop(link).close()
            case "flush":
                if link in self._stations:
                    self._stations[link].flush()
                self._channel.send({"do": "flushed"})

    def _report_fault(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """By type and place only, since a message may quote a secret."""
        error = context.get("exception")
        if error and not isinstance(error, OSError):
            place = error.__traceback__
            while place and place.tb_next:
                place = place.tb_next
            where = f" at {place.tb_frame.f_code.co_filename}:{place.tb_lineno}" if place else ""
            self._channel.send(
                {"do": "record", "fields": {"status": f"fault: {type(error).__name__}{where}"}}
            )


async def _serve() -> None:
    Server()  # the loop keeps it, through its channel
    await asyncio.Future()


def confine() -> None:
    """No file can be changed, no program run and no process traced. Resolvers read all over the disk."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the secrets
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
    landlock.restrict_self(cast("Spec", {"mounts": [{"target": "/", "kind": "read"}], "files": {}}))


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    confine()  # before any thread, as Landlock binds only the caller and what it starts
    uvloop.run(_serve())
