"""HTTP/1 on a stream, and the check that every readable request gets."""

import re

import h11

from dshgate.gateway.egress.rules import Destination, Rules
from dshgate.gateway.egress.turns import take_turn
from dshgate.gateway.egress.wire import Stream
from dshgate.policy.hosts import split_port

MAX_HEAD = 128 * 1024  # bytes

Headers = list[tuple[bytes, bytes]]
_ABSOLUTE = re.compile(rb"https?://([^/?#]*)(.*)", re.IGNORECASE)


class Peer:
    """One side of an HTTP conversation. All that is sent is written afresh from what was parsed."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, MAX_HEAD)

    async def next(self) -> object:
        await take_turn()  # one read may hold thousands of events
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.fill()
        return event

    async def next_request(self, to: Destination) -> h11.Request | None:
        """None once the client has finished."""
        try:
            event = await self.next()
        except h11.RemoteProtocolError:
            raise to.refusal("a request is malformed, or has not exactly one Host") from None
        return event if isinstance(event, h11.Request) else None

    async def fill(self) -> bool:
        data = await self.stream.recv()
        self.http.receive_data(data)
        return bool(data)

    async def send(self, event: h11.Event) -> None:
        await self.stream.send(self.http.send(event) or b"")

    async def pass_body(self, to: "Peer") -> None:
        while isinstance(event := await self.next(), h11.Data):
            await to.send(event)
        await to.send(h11.EndOfMessage())  # without trailers, where another Host could hide


def value_of(message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes) -> bytes:
    return b",".join(value for key, value in message.headers if key == name)


def without(headers: Headers, *names: bytes) -> Headers:
    return [header for header in headers if header[0].lower() not in names]


def checked(request: h11.Request, to: Destination, rules: Rules) -> tuple[bytes, Headers]:
    """The target and headers to send on. Raises Denied unless every host that it names was dialled."""
    target, headers = request.target, request.headers.raw_items()
    if request.method.upper() == b"CONNECT" or request.http_version not in (b"1.0", b"1.1"):
        raise to.refusal("a request that opens a tunnel could name any host inside it")
    chunked = value_of(request, b"transfer-encoding")
    if chunked and (value_of(request, b"content-length") or request.http_version == b"1.0"):
        raise to.refusal("a request gives its length in two ways")
    if host := value_of(request, b"host"):
        _check_authority(host, "Host", to, rules)
    else:
        headers = [(b"Host", str(to).encode()), *without(headers, b"host")]
    if absolute := _ABSOLUTE.fullmatch(target):
        _check_authority(absolute[1], "URL's host", to, rules)
        target = b"/" + absolute[2].removeprefix(b"/")
    if not (target.startswith(b"/") or target == b"*"):
        raise to.refusal("a request's target is not a path")
    if b"h2" in value_of(request, b"upgrade").lower():  # HTTP/2 would name hosts where they are not read
        headers = without(headers, b"upgrade", b"http2-settings")
    return target, headers


def _check_authority(authority: bytes, what: str, to: Destination, rules: Rules) -> None:
    try:
        name, _ = split_port(authority.decode("ascii"))
    except ValueError:
        name = ""
    rules.check_name(to, what, name)
