"""The gateway's handle on one jail."""

import asyncio
import marshal
import os
import signal
import socket
import struct
import threading
from collections import deque
from contextlib import suppress

from dshgate.sandbox_node.jail import cures, kernel, process
from dshgate.sandbox_node.jail.spec import Spec

_MOST_DESCRIPTORS = 253  # SCM_MAX_FD
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS) + socket.CMSG_SPACE(12)


class JailError(Exception):
    """A layer could not be applied, so nothing ran. The message names the cure."""


class Jail:
    """`channel`, `output` and `sockets` belong to whoever launched it."""

    def __init__(self, control: socket.socket, channel: socket.socket, output: int) -> None:
        self.channel, self.output = channel, output
        self.sockets: list[socket.socket] = []
        self.init_pid = self.program_pid = 0
        self._loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[None] = self._loop.create_future()
        self._status: int | None = None
        # The program's exit code, or minus its signal. Set once every process in the jail is gone.
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self._control = control
        self._pidfd = self._scratch = -1
        self._closing = threading.Lock()  # a watchdog thread must not use a number that has been reused
        self._socket_requests: deque[asyncio.Future[socket.socket]] = deque()
        self._loop.add_reader(control.fileno(), self._receive)

    @classmethod
    async def launch(cls, spec: Spec) -> "Jail":
        control, their_control = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        channel, their_channel = socket.socketpair()
        output, their_output = os.pipe()
        os.fchmod(their_output, 0o622)  # /dev/stdout reopens it, under root as another uid
        jail = cls(control, channel, output)
        try:
            with (
                their_control,
                their_channel,
                open(their_output, "wb", buffering=0),
                open(kernel.memfd_create("spec"), "w+b") as file,
            ):
                file.write(marshal.dumps(dict(spec)))
                file.seek(0)
                fds = [file.fileno(), their_control.fileno(), their_channel.fileno(), their_output]
                with suppress(ConnectionError):  # then the control socket closes, and that is reported
                    socket.send_fds(process.launcher(), [b"!"], fds)
            await jail._ready
        except BaseException:
            jail._ready.cancel()
            jail._hang_up()
            channel.close()
            os.close(output)
            raise
        return jail

    def kill(self) -> None:
        with self._closing, suppress(ProcessLookupError):
            if self._pidfd >= 0:
                kernel.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def scratch_bytes(self) -> int:
        """What the private /tmp holds."""
        with self._closing:
            usage = os.fstatvfs(self._scratch)
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize

    async def new_socket(self) -> socket.socket:
        """An unconnected TCP socket in the jail's network namespace."""
        self._control.send(b"!")
        request: asyncio.Future[socket.socket] = self._loop.create_future()
        self._socket_requests.append(request)
        return await request

    def _receive(self) -> None:
        try:
            data, ancillary, flags, _ = self._control.recvmsg(
                65536, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC
            )
        except ConnectionError:
            data, ancillary, flags = b"", [], 0
        attached = {kind: payload for _, kind, payload in ancillary}
        fds = list(memoryview(attached.get(socket.SCM_RIGHTS, b"")).cast("i"))
        sender = struct.unpack_from("i", attached.get(socket.SCM_CREDENTIALS, bytes(4)))[0]
        match marshal.loads(data) if data else ("gone",):
            case _ if flags & socket.MSG_CTRUNC:  # the kernel has dropped those that did not fit
                for fd in fds:
                    os.close(fd)
                self._hang_up(
                    "the gateway can open no more files. Raise `ulimit -n`, or the unit's LimitNOFILE=."
                )
            case ("program",):
                self.program_pid = sender
            case ("ready",):
                self.init_pid = sender
                self._pidfd, self._scratch, *sockets = fds
                self.sockets = [socket.socket(fileno=fd) for fd in sockets]
                if not self._ready.done():
                    self._ready.set_result(None)
            case ("socket",):
                inside = socket.socket(fileno=fds[0])
                if (request := self._socket_requests.popleft()).done():
                    inside.close()
                else:
                    request.set_result(inside)
            case ("exit", status):
                self._status = status
            case ("failed", layer, errno, detail):
                self._hang_up(cures.explain(layer, errno, detail))
            case _:
                self._hang_up()

    def _hang_up(self, reason: str = "") -> None:
        if not self._ready.done():
            self._ready.set_exception(JailError(reason or process.last_words()))
        if self._control.fileno() < 0:
            return
        self._loop.remove_reader(self._control.fileno())
        self._control.close()
        for request in self._socket_requests:
            if not request.done():
                request.set_exception(ConnectionError("the sandbox has ended"))
        if self._pidfd >= 0:  # readable once pid 1 is gone, and it goes last
            self._loop.add_reader(self._pidfd, self._finish)

    def _finish(self) -> None:
        self._loop.remove_reader(self._pidfd)
        with self._closing:
            for fd in (self._pidfd, self._scratch):
                os.close(fd)
            self._pidfd = self._scratch = -1
        if not self.ended.done():
            self.ended.set_result(-signal.SIGKILL if self._status is None else self._status)
