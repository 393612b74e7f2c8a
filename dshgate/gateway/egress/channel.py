"""Messages, with descriptors, between the gateway and the egress process. Neither waits for the other."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import orjson

MAX_MESSAGE = 200_000  # bytes; a packet must fit Linux's default socket buffer
MAX_DESCRIPTORS = 250  # the kernel passes 253 at most

Message = dict[str, Any]


class Channel:
    """One end of a SOCK_SEQPACKET pair. `receive` owns the descriptors that it is given."""

    def __init__(
        self, sock: socket.socket, receive: Callable[[Message, list[int]], None], lost: Callable[[], None]
    ) -> None:
        self._sock, self._receive, self._lost = sock, receive, lost
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """The caller keeps its descriptors, and may close them at once."""
        self._unsent.append((orjson.dumps(message), [os.dup(fd) for fd in descriptors]))
        self._write()

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        while self._unsent:
            self._drop_first()

    def _drop_first(self) -> None:
        for fd in self._unsent.popleft()[1]:
            os.close(fd)

    def _write(self) -> None:
        while self._unsent:
            data, descriptors = self._unsent[0]
            try:
                socket.send_fds(self._sock, [data], descriptors)
            except BlockingIOError:
                self._loop.add_writer(self._sock.fileno(), self._write)
                return
            except OSError:
                self._sock.shutdown(socket.SHUT_RDWR)  # so that both ends read the loss
            self._drop_first()
        self._loop.remove_writer(self._sock.fileno())

    def _read(self) -> None:
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._sock, MAX_MESSAGE, MAX_DESCRIPTORS)
        except BlockingIOError:
            return
        except OSError:
            data, flags = b"", 0
        if data and not flags & socket.MSG_CTRUNC:  # out of descriptors, the process had best start afresh
            self._receive(orjson.loads(data), descriptors)
        else:
            self._lost()
