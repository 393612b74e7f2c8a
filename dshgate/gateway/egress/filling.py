"""Putting secrets into a request, and taking their echoes out of the reply. No I/O."""

import base64
import binascii
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote, unquote

from dshgate.gateway.egress.http1 import Headers
from dshgate.gateway.egress.opening import Malformed
from dshgate.gateway.egress.secrets import Secret, placeholder

MAX_FILLS = 8  # of one secret in one request, or a short request could grow without bound
TELLING_BYTES = 3  # of an echo, on which it may depend whether a stream is held back

_UP_TO_CONTROL = re.compile(rb".*[\x00-\x1f]", re.DOTALL)


def fill(target: bytes, headers: Headers, secrets: Sequence[Secret]) -> tuple[bytes, Headers, set[bytes]]:
    """Each secret at its own place and nowhere else. Also returns the Basic credentials that this made."""
    made: set[bytes] = set()
    for secret in secrets:
        filler, place = _Filler(secret, made), (secret.header or "").lower().encode()
        if secret.query:
            target = filler.query(target)
        headers = [(k, filler.header(v) if k.lower() == place else v) for k, v in headers]
    return target, headers, made


def unfill(headers: Headers, secrets: Sequence[Secret]) -> Headers:
    """A redirect or a next page that repeats the query gets the placeholder back, so it can be followed."""
    for secret in secrets:
        if secret.query:
            swap = _in_url(secret), placeholder(secret.name).encode()
            headers = [
                (k, v.replace(*swap) if k.lower() in (b"location", b"link") else v) for k, v in headers
            ]
    return headers


def _in_url(secret: Secret) -> bytes:
    return quote(secret.value, safe="").encode()


class _Filler:
    """One secret, in one request."""

    def __init__(self, secret: Secret, made: set[bytes]) -> None:
        self._secret, self._made, self._fills = secret, made, 0
        self._stand_in = placeholder(secret.name).encode()

    def query(self, target: bytes) -> bytes:
        path, mark, query = target.partition(b"?")
        pairs, encoded = [pair.partition(b"=") for pair in query.split(b"&")], _in_url(self._secret)
        return (path + mark) + b"&".join(
            key + equals + (self._put(encoded, value) if unquote(key) == self._secret.query else value)
            for key, equals, value in pairs
        )

    def header(self, value: bytes) -> bytes:
        real = self._secret.value.encode()
        scheme, _, encoded = value.partition(b" ")
        if scheme.lower() != b"basic" or self._stand_in in value:
            return self._put(real, value)
        try:
            login = base64.b64decode(encoded.strip(), validate=True)
        except binascii.Error:
            return value
        if self._stand_in not in login:
            return value
        credential = base64.b64encode(self._put(real, login))
        self._made.add(credential.rstrip(b"="))
        return scheme + b" " + credential

    def _put(self, real: bytes, text: bytes) -> bytes:
        self._fills += text.count(self._stand_in)
        if self._fills > MAX_FILLS:
            raise Malformed(f"a request asks for the secret {self._secret.name} more than {MAX_FILLS} times")
        return text.replace(self._stand_in, real)


class Scrubber:
    """Overwrites echoes in a stream with as many asterisks, so lengths and offsets stay true.

    It holds back only an ending that could be the start of an echo, so a stream stays a stream.
    """

    def __init__(self, echoes: Iterable[bytes]) -> None:
        self._echoes = tuple(echoes)
        self._held = self._held_masked = b""

    def feed(self, chunk: bytes, *, last: bool = False) -> bytes:
        data = self._held + chunk
        masked = bytearray(self._held_masked + chunk)
        cut = len(data)
        for echo in self._echoes:
            at = data.find(echo)
            while at >= 0:
                masked[at : at + len(echo)] = b"*" * len(echo)
                at = data.find(echo, at + 1)
            if not last:
                cut = min(cut, _start_of_partial(data, echo))
        self._held, self._held_masked = data[cut:], bytes(masked[cut:])
        return bytes(masked[:cut])

    def whole(self, data: bytes) -> bytes:
        """Something complete in itself, which is no part of the stream."""
        return Scrubber(self._echoes).feed(data, last=True)


def _start_of_partial(data: bytes, echo: bytes) -> int:
    """Judged by the echo's first bytes alone, or a plugin whose guesses come back could spell out the rest."""
    start, telling = max(0, len(data) - len(echo) + 1), echo[:TELLING_BYTES]
    if line := _UP_TO_CONTROL.match(data, start):  # no secret that is filled in has a control character
        start = line.end()
    if (at := data.find(telling, start)) >= 0:
        return at
    endings = range(max(start, len(data) - len(telling) + 1), len(data))
    return next((at for at in endings if telling.startswith(data[at:])), len(data))
