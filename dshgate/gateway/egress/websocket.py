"""Scrubbing what a WebSocket server sends, whose messages may be cut anywhere into frames. No I/O."""

from dshgate.gateway.egress.filling import Scrubber
from dshgate.gateway.egress.opening import Malformed

FINAL, RESERVED, CONTROL, OPCODE, MASKED = 0x80, 0x70, 0x08, 0x0F, 0x80
LENGTH_BYTES = {126: 2, 127: 8}


class FrameScrubber:
    """Each piece of a message leaves as a frame of its own, so that nothing large is ever held."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._unparsed = bytearray()
        self._flags = 0  # of the data frame that is arriving
        self._left: int | None = None  # bytes of it still to come

    def feed(self, data: bytes) -> bytes:
        self._unparsed += data
        out = bytearray()
        while (piece := self._header() if self._left is None else self._payload(self._left)) is not None:
            out += piece
        return bytes(out)

    def _take(self, size: int) -> bytes:
        taken = bytes(self._unparsed[:size])
        del self._unparsed[:size]
        return taken

    def _header(self) -> bytes | None:
        if len(self._unparsed) < 2:
            return None
        flags, size = self._unparsed[:2]
        if flags & RESERVED or size & MASKED or (flags & CONTROL and size in LENGTH_BYTES):
            raise Malformed("a WebSocket frame is compressed, masked or too long")
        wanted = 2 + (size if flags & CONTROL else LENGTH_BYTES.get(size, 0))
        if len(self._unparsed) < wanted:
            return None
        rest = self._take(wanted)[2:]
        if flags & CONTROL:
            return _frame(flags, self._scrubber.whole(rest))
        self._flags, self._left = flags, int.from_bytes(rest) if rest else size
        return b""

    def _payload(self, left: int) -> bytes | None:
        if left and not self._unparsed:
            return None
        piece = self._take(left)
        self._left = left - len(piece) or None
        final = self._flags & FINAL if self._left is None else 0
        opcode, self._flags = self._flags & OPCODE, self._flags & FINAL
        return _frame(final | opcode, self._scrubber.feed(piece, last=bool(final)))


def _frame(flags: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return bytes([flags, size]) + payload
    marker = 126 if size < 1 << 16 else 127
    return bytes([flags, marker]) + size.to_bytes(LENGTH_BYTES[marker]) + payload
