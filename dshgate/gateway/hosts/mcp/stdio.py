"""Lines on stdin and stdout, be they pipes, sockets, terminals or files, with bounded buffers.

asyncio's pipe transports refuse files, so this works on the descriptors.
"""

import asyncio
import json
import os
from codecs import BOM_UTF8
from collections.abc import Callable

import orjson

MAX_LINE_BYTES = 16 << 20
UNSENT_BYTES = 1 << 20  # while more than this waits for the host, no further request is read
_READ_BYTES = 64 << 10


class Stdio:
    """Takes descriptors 0 and 1 for itself: a stray print then lands on stderr, not in the protocol."""

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), os.dup(1)
        self._was_blocking = {fd: os.get_blocking(fd) for fd in (self._input, self._output)}
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()
        self._searched = 0
        self._overlong = False
        self._unsent = bytearray()
        self._held = False
        self._watching = False
        self._exhausted = False
        self._next_read: asyncio.Handle | None = None
        self._on_line: Callable[[bytes | None], None] = lambda _: None
        self.ended = asyncio.Event()  # every line has been handed over
        self.broken = asyncio.Event()  # the host has closed stdout
        self.flushed = asyncio.Event()
        self.flushed.set()

    def start(self, on_line: Callable[[bytes | None], None]) -> None:
        """`on_line` gets None in place of a line that is too long."""
        self._on_line = on_line
        for fd in self._was_blocking:
            os.set_blocking(fd, False)
        self._dispatch()

    def hold(self, held: bool) -> None:
        """While held, no line is handed over, and the host's writes block in the end."""
        if held != self._held:
            self._held = held
            if not held:
                self._loop.call_soon(self._dispatch)

    def stop_reading(self) -> None:
        """What has arrived is still handed over."""
        if not self._exhausted:
            self._read()
        self._exhausted = True
        self._dispatch()

    def send(self, message: object) -> None:
        try:
            line = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
        except orjson.JSONEncodeError:  # a host's own id may be a huge number or a lone surrogate
            line = json.dumps(message).encode() + b"\n"
        if self._unsent:
            self._unsent += line
        elif (sent := self._write(line)) < len(line):
            self._unsent += memoryview(line)[sent:]
            self.flushed.clear()
            self._loop.add_writer(self._output, self._flush)

    def close(self) -> None:
        self._exhausted = True
        self._watch(False)
        if self._unsent:
            self._loop.remove_writer(self._output)
        for fd, blocking in self._was_blocking.items():
            os.set_blocking(fd, blocking)  # a terminal's mode is shared with the shell

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return os.write(self._output, data)
        except BlockingIOError:
            return 0
        except OSError:
            self.broken.set()
            return len(data)

    def _flush(self) -> None:
        del self._unsent[: self._write(self._unsent)]
        if not self._unsent:
            self._loop.remove_writer(self._output)
            self.flushed.set()
            self._dispatch()

    def _read(self) -> None:
        try:
            data = os.read(self._input, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:  # a reset socket or a hung-up terminal
            data = b""
        self._exhausted = not data
        self._unread += data or b"\n"  # the last line needs no end
        self._dispatch()

    def _dispatch(self) -> None:
        while not self._held and len(self._unsent) <= UNSENT_BYTES:
            end = self._unread.find(b"\n", self._searched)
            if end < 0:
                self._await_more()
                return
            line = bytes(self._unread[:end]).removeprefix(BOM_UTF8)
            del self._unread[: end + 1]
            overlong, self._overlong, self._searched = self._overlong or end > MAX_LINE_BYTES, False, 0
            if overlong or line.strip():
                self._on_line(None if overlong else line)
        self._watch(False)

    def _await_more(self) -> None:
        if len(self._unread) > MAX_LINE_BYTES:
            self._overlong = True
            self._unread.clear()
        self._searched = len(self._unread)
        self._watch(not self._exhausted)
        if self._exhausted:
            self.ended.set()

    def _watch(self, wanted: bool) -> None:
        if wanted and self._watching:
            return
        if self._next_read:
            self._next_read.cancel()
        if self._watching:
            self._loop.remove_reader(self._input)
        self._watching = False
        if wanted:
            try:
                self._loop.add_reader(self._input, self._read)
                self._watching = True
            except PermissionError:  # epoll refuses files, which are always ready
                self._next_read = self._loop.call_soon(self._read)
