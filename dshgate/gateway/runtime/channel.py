"""JSON-RPC with one sidecar, a line to a message. Every byte that arrives is hostile until checked."""

from collections.abc import Callable, Iterator
from typing import Any

import orjson

from dshgate.gateway.runtime.pacing import PacedProtocol

MAX_FRAME = 16 << 20
MAX_VALUES = 1 << 20  # a frame of tiny values would parse to fifty times its size
MAX_UNSENT = 64 << 20  # for a sidecar that has stopped reading


class Breach(Exception):
    """The sidecar broke the protocol. That ends its sandbox."""


class Frames:
    """Bytes in, messages out."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> Iterator[dict[str, Any]]:
        *ends, rest = data.split(b"\n")
        for end in ends:
            frame: bytes | bytearray = end
            if self._partial:
                self._partial += end
                frame, self._partial = self._partial, bytearray()
            yield _parse(frame)
        self._partial += rest
        _check_length(self._partial)


def _check_length(frame: bytes | bytearray) -> None:
    if len(frame) > MAX_FRAME:
        raise Breach(f"it sent a frame of over {MAX_FRAME >> 20} MiB")


def _count_values(frame: bytes | bytearray) -> int:
    """About how many a frame holds: its commas and openings, outside strings."""
    pieces = bytes(frame).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_VALUES)
    return sum(map(b"".join(pieces[::2]).count, (b",", b"[", b"{"))) + len(pieces) // 4


def _parse(frame: bytes | bytearray) -> dict[str, Any]:
    if len(frame) > 2 * MAX_VALUES:
        _check_length(frame)
        if _count_values(frame) > MAX_VALUES:
            raise Breach(f"it sent a frame of over {MAX_VALUES:,} values")
    try:
        message = orjson.loads(frame)  # bounds the depth, and refuses NaN and bad UTF-8
    except orjson.JSONDecodeError as error:
        raise Breach(f"it sent a frame that is not JSON ({error.msg})") from None
    if not isinstance(message, dict):
        raise Breach("it sent a frame that is not an object")
    return message


class Channel(PacedProtocol):
    def __init__(self, receive: Callable[[dict[str, Any]], None], breached: Callable[[str], None]) -> None:
        super().__init__()
        self._frames = Frames()
        self._receive, self._breached = receive, breached

    def consume(self, data: bytes) -> None:
        try:
            for message in self._frames.feed(data):
                self._receive(message)
        except Breach as breach:
            self.transport.abort()
            self._breached(f"it broke the protocol: {breach}")

    @property
    def is_backed_up(self) -> bool:
        return not self.transport.is_closing() and self.transport.get_write_buffer_size() > MAX_UNSENT

    def send(self, **message: object) -> None:
        """Raises ValueError for a message that cannot be a frame."""
        try:
            frame = orjson.dumps({"jsonrpc": "2.0", **message}, option=orjson.OPT_APPEND_NEWLINE)
        except orjson.JSONEncodeError as error:
            raise ValueError(str(error)) from None
        if len(frame) > MAX_FRAME:
            raise ValueError(f"it is over the limit of {MAX_FRAME >> 20} MiB")
        if not self.transport.is_closing():
            self.transport.write(frame)
