"""Putting secrets into a request, and taking their echoes out of the reply. No I/O."""

import base64
import binascii
from collections.abc import Iterable, Sequence
from urllib.parse import quote, unquote

from dshgate.gateway.egress.http1 import Headers
from dshgate.gateway.egress.secrets import Secret, placeholder


def fill(target: bytes, headers: Headers, secrets: Sequence[Secret]) -> tuple[bytes, Headers, set[bytes]]:
    """Each secret at its own place and nowhere else. Also returns the Basic credentials that this made."""
    made: set[bytes] = set()
    for secret in secrets:
        if secret.query:
            target = _fill_query(target, secret)
        place = (secret.header or "").lower().encode()
        headers = [(k, _fill_header(v, secret, made) if k.lower() == place else v) for k, v in headers]
    return target, headers, made


def _fill_query(target: bytes, secret: Secret) -> bytes:
    path, mark, query = target.partition(b"?")
    stand_in, encoded = placeholder(secret.name).encode(), quote(secret.value, safe="").encode()
    pairs = [pair.partition(b"=") for pair in query.split(b"&")]
    return (path + mark) + b"&".join(
        key + equals + (value.replace(stand_in, encoded) if unquote(key) == secret.query else value)
        for key, equals, value in pairs
    )


def _fill_header(value: bytes, secret: Secret, made: set[bytes]) -> bytes:
    stand_in, real = placeholder(secret.name).encode(), secret.value.encode()
    scheme, _, encoded = value.partition(b" ")
    if scheme.lower() != b"basic" or stand_in in value:
        return value.replace(stand_in, real)
    try:
        login = base64.b64decode(encoded.strip(), validate=True)
    except binascii.Error:
        return value
    if stand_in not in login:
        return value
    credential = base64.b64encode(login.replace(stand_in, real))
    made.add(credential.rstrip(b"="))
    return scheme + b" " + credential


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
    at = data.find(echo[:1], max(0, len(data) - len(echo) + 1))
    while at >= 0 and not echo.startswith(data[at:]):
        at = data.find(echo[:1], at + 1)
    return len(data) if at < 0 else at
