"""A plugin's stdout and stderr, as a log: scrubbed, escaped, and bounded in rate and in size."""

import codecs
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dshgate.gateway.egress.secrets import Secrets, spellings
from dshgate.gateway.runtime.pacing import PacedProtocol
from dshgate.gateway.text import clipped, visible

BYTES_PER_SECOND = 64 << 10
BURST_BYTES = 256 << 10
FILE_BYTES = 1 << 20  # and as much again in the file before it
LINE_CHARACTERS = 4000
_LINE_OVERHEAD = 32
_TAIL_LINES = 20


class Log:
    """One plugin's log. It outlasts each sandbox, so that a restart does not renew the rate."""

    def __init__(
        self, path: Path | None, echo: Callable[[str], None] | None = None, hide: Callable[[str], str] = str
    ) -> None:
        self._path, self._echo, self._hide = path, echo, hide
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._allowance, self._refilled = float(BURST_BYTES), time.monotonic()
        self._dropping = False

    def write(self, text: str) -> None:
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._refilled) * BYTES_PER_SECOND, BURST_BYTES)
        self._refilled = now
        if self._dropping and self._allowance < BYTES_PER_SECOND:
            return
        self._dropping, lines = False, []
        for line in self._hide(text).removesuffix("\n").split("\n"):
            lines.append(
                clipped(visible(line[: LINE_CHARACTERS + 1].removesuffix("\r"), "\t"), LINE_CHARACTERS)
            )
            self._allowance -= len(lines[-1].encode()) + _LINE_OVERHEAD
            if self._allowance < 0:
                self._dropping = True
                lines.append(f"[dshgate: output is being dropped: it is over {BYTES_PER_SECOND >> 10} KiB/s]")
                break
        self.tail += lines
        self._append(lines)
        if echo := self._echo:
            for line in lines:
                echo(line)

    def _append(self, lines: list[str]) -> None:
        if not self._path:
            return
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        with suppress(OSError), self._path.open("ab") as file:  # a full disk costs the log, not the call
            file.write("".join(f"{stamp} {line}\n" for line in lines).encode())
            if file.tell() > FILE_BYTES:
                self._path.replace(f"{self._path}.1")


class Output(PacedProtocol):
    """Cuts one sandbox's stream into lines, never in the middle of a secret."""

    def __init__(self, log: Log, secrets: Secrets) -> None:
        super().__init__()
        self._log, self._secrets = log, secrets
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._pending = ""
        self._reserve = max(
            (len(each) for secret in secrets.held for each in spellings(secret.value)), default=0
        )
        self._spanning = [secret.value for secret in secrets.held if "\n" in secret.value]

    def consume(self, data: bytes) -> None:
        text = self._secrets.scrub(self._pending + self._decode(data))
        cut = text.rfind("\n", 0, self._settled(text)) + 1
        if len(text) - cut > LINE_CHARACTERS + self._reserve:
            cut = len(text) - self._reserve
        if cut:
            self._log.write(text[:cut])
        self._pending = text[cut:]

    def _settled(self, text: str) -> int:
        """Where a secret of several lines may have begun, else the end."""
        for value in self._spanning:
            opening = value[: value.index("\n") + 1]
            start = text.find(opening, max(len(text) - len(value), 0))
            while start >= 0 and not value.startswith(text[start:]):
                start = text.find(opening, start + 1)
            text = text if start < 0 else text[:start]
        return len(text)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._pending:
            self._log.write(self._pending)
        super().connection_lost(exc)
