"""The gateway's handle on one egress process."""

import asyncio
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import dshgate
from dshgate.gateway.egress.channel import Channel, Message

PATIENCE = 10.0  # seconds for an answer, which may include the process's start
START = "import sys; sys.path[:] = sys.argv[1:]; from dshgate.gateway.egress.server import main; main()"
TRUST_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


class Worker:
    """The process starts with its channel as standard input, and exits when that closes."""

    def __init__(self, receive: Callable[[Message], None], lost: Callable[[], None]) -> None:
        self._receive, self._heard = receive, False
        self._flushes: list[asyncio.Future[None]] = []
        # With no search domain, the only name that the resolver asks for is the one that was granted.
        env = {"LOCALDOMAIN": "."} | {
            name: os.environ[name] for name in TRUST_VARIABLES if name in os.environ
        }
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", START, *_import_path()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=env,
                start_new_session=True,
            )
        self.channel = Channel(ours, self._received, lost)

    @property
    def awake(self) -> bool:
        """Until it is, it has read no socket, so a short call need not wait to ask it anything."""
        return self._heard or any_readable([self.channel])

    async def flush(self, link: int | None) -> None:
        """Returns once all that the process knows of this link, or has to record at all, has arrived."""
        done = asyncio.get_running_loop().create_future()
        self._flushes.append(done)
        self.channel.send({"do": "flush", "link": link})
        await asyncio.wait([done], timeout=PATIENCE)

    def end(self) -> int:
        """Its exit status. It keeps nothing that a kill could lose."""
        self.channel.close()
        while self._flushes:
            self._flushes.pop().set_result(None)
        self._process.kill()
        return self._process.wait()

    def _received(self, message: Message, _: list[int]) -> None:
        if message["do"] == "awake":
            self._heard = True
        elif message["do"] == "flushed":
            self._flushes.pop(0).set_result(None)
        else:
            self._receive(message)


def any_readable(sockets: Iterable[socket.socket | Channel]) -> bool:
    waiting = select.poll()
    for sock in sockets:
        waiting.register(sock, select.POLLIN)
    return bool(waiting.poll(0))


def _import_path() -> list[str]:
    """The gateway's own, less the current folder, in which a plugin may be able to write."""
    here = os.path.realpath(".")
    entries = [entry for entry in sys.path if os.path.isabs(entry) and entry != here]
    root = str(Path(dshgate.__file__).parents[1])
    return entries if root in entries else [root, *entries]
