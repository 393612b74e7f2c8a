"""Non-blocking sockets, plain or in TLS. Each read waits its turn, so no stream starves another."""

import asyncio
import fcntl
import os
import socket
import ssl
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from dshgate.gateway.egress.turns import take_turn

CHUNK = 64 * 1024  # bytes read at once
MAX_UNSENT = 512 * 1024  # bytes that may wait in a socket
LARGE_PIPES, PIPE_SIZE = 16, 1024 * 1024  # while all of these are in use, further pipes hold 64 KiB
HALF_CLOSED_PATIENCE = 120.0  # seconds of silence, after one side has finished, until the other is cut
TCP_NOTSENT_LOWAT = 25
RESET_ON_CLOSE = struct.pack("ii", 1, 0)

Work = Coroutine[Any, Any, None]


class _Pipes:
    """A pipe is lent only while it has bytes in it, so an idle connection costs none."""

    def __init__(self) -> None:
        self._large: set[tuple[int, int]] = set()
        self._spare: list[tuple[int, int]] = []

    def take(self) -> tuple[int, int]:
        if self._spare:
            return self._spare.pop()
        pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if len(self._large) < LARGE_PIPES:
            self._large.add(pipe)
            with suppress(PermissionError):  # past the user's share of pipe memory, a small one will do
                fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        return pipe

    def give_back(self, pipe: tuple[int, int], empty: bool) -> None:
        """What is left in one must never reach another connection."""
        if empty and pipe in self._large:
            self._spare.append(pipe)
        else:
            self._large.discard(pipe)
            for fd in pipe:
                os.close(fd)


_pipes = _Pipes()


class Wire:
    """`moved` counts the bytes that have been read from it; `dialled` is the address given to `connect`."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, MAX_UNSENT)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a peer that vanishes keeps its place
        self.sock, self.moved, self.dialled = sock, 0, ""
        self._fd = sock.fileno()
        self._unread = b""
        self._loop = asyncio.get_running_loop()

    async def connect(self, address: tuple[str, int]) -> None:
        self.dialled = address[0]
        with suppress(BlockingIOError):
            self.sock.connect(address)
        if not self.connected:
            await self._writable()
            if error := self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(error, os.strerror(error))

    @property
    def connected(self) -> bool:
        try:
            return bool(self.sock.getpeername())
        except OSError:
            return False

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def recv(self) -> bytes:
        """Empty at the end. Cancelling loses nothing."""
        if not self._unread:
            await self._readable()
        await take_turn()
        data, self._unread = self._unread, b""
        if not data:
            data = self.sock.recv(CHUNK)
            self.moved += len(data)
        return data

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.sock.send(rest) :]
            except BlockingIOError:
                await self._writable()

    async def splice_to(self, other: "Wire") -> None:
        """Pass on everything, and then the end. The kernel moves the bytes; Python only counts them."""
        if self._unread:
            await other.send(await self.recv())
        while True:
            await self._readable()
            if not await self._splice_once(other):
                await other.finish()
                return

    async def finish(self) -> None:
        self.sock.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool = False) -> None:
        """A reset tells the peer that what it has received is not the whole."""
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            if reset:
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            self.sock.close()
            self._fd = -1

    async def _splice_once(self, other: "Wire") -> int:
        outlet, inlet = pipe = _pipes.take()
        left = 0
        try:
            left = size = os.splice(self._fd, inlet, PIPE_SIZE, flags=os.SPLICE_F_NONBLOCK)
            self.moved += size
            while left:
                try:
                    left -= os.splice(outlet, other._fd, left, flags=os.SPLICE_F_NONBLOCK)
                except BlockingIOError:
                    await other._writable()
            return size
        finally:
            _pipes.give_back(pipe, empty=not left)

    def _readable(self) -> Work:
        return self._ready(self._loop.add_reader, self._loop.remove_reader)

    def _writable(self) -> Work:
        return self._ready(self._loop.add_writer, self._loop.remove_writer)

    async def _ready(self, watch: Callable[..., None], unwatch: Callable[[int], bool]) -> None:
        ready = self._loop.create_future()
        watch(self._fd, lambda: None if ready.done() else ready.set_result(None))
        try:
            await ready
        finally:
            if self._fd >= 0:  # once closed, the number may be another socket's
                unwatch(self._fd)


class TlsWire:
    """TLS over a Wire: as a client if it is given the server's name, else as a server."""

    def __init__(self, wire: Wire, context: ssl.SSLContext, server: str | None = None) -> None:
        self.sock = wire.sock
        self._wire, self._incoming, self._outgoing = wire, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, server)
        self._sending = asyncio.Lock()

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                if not await self._fill():
                    raise ConnectionResetError("the TLS handshake was cut short") from None

    async def recv(self) -> bytes:
        while True:
            pieces = []
            try:
                while piece := self._tls.read(CHUNK):
                    pieces.append(piece)
            except ssl.SSLZeroReturnError:
                pass
            except ssl.SSLWantReadError:
                if not pieces and await self._fill():
                    continue
            return b"".join(pieces)

    async def send(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def finish(self) -> None:
        with suppress(ssl.SSLWantReadError):
            self._tls.unwrap()
        await self._flush()
        await self._wire.finish()

    async def _fill(self) -> int:
        if self._outgoing.pending:  # reading writes too, as when it declines to renegotiate
            await self._flush()
        return self._incoming.write(await self._wire.recv())

    async def _flush(self) -> None:
        async with self._sending:
            await self._wire.send(self._outgoing.read())


Stream = Wire | TlsWire


async def stop(task: asyncio.Task[None]) -> None:
    """Returns once it has let go of its wires."""
    if task.cancel():
        await asyncio.wait([task])
    forget(task)


def forget(task: asyncio.Task[None]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # read, so that asyncio does not report it


async def duplex(client: Wire, server: Wire, upward: Work, downward: Work) -> None:
    """Run both directions until both have ended, or one has failed."""
    up, down = tasks = asyncio.create_task(upward), asyncio.create_task(downward)
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        # A server may answer and hang up before it has read everything; its answer must still arrive.
        if up.done() and not (isinstance(up.exception(), OSError) and client.connected):
            up.result()
        if down.done():
            down.result()
        last, before = down if up.done() else up, -1
        while not last.done():
            if before == (before := client.moved + server.moved):
                raise TimeoutError
            await asyncio.wait([last], timeout=HALF_CLOSED_PATIENCE)
        if not (last is up and isinstance(up.exception(), OSError)):
            last.result()
    finally:
        forget(up)
        forget(down)
