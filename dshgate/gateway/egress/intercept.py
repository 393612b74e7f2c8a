"""A conversation with a secret's host: each request is filled in, and each reply is scrubbed."""

import asyncio
import socket
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import h11

from dshgate.gateway.egress.filling import Scrubber, fill, unfill
from dshgate.gateway.egress.http1 import Peer, checked, value_of, without
from dshgate.gateway.egress.rules import Destination, Rules
from dshgate.gateway.egress.secrets import Secret, spellings
from dshgate.gateway.egress.turns import take_turn
from dshgate.gateway.egress.websocket import FrameScrubber
from dshgate.gateway.egress.wire import CHUNK, HALF_CLOSED_PATIENCE, Stream, forget, stop

GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Interception:
    """The caller has made sure that `server` is the secrets' own host."""

    def __init__(
        self, client: Stream, server: Stream, to: Destination, rules: Rules, secrets: Sequence[Secret]
    ) -> None:
        self._client, self._server = Peer(client, h11.SERVER), Peer(server, h11.CLIENT)
        self._to, self._rules, self._secrets = to, rules, secrets
        self._echoes = {spelling.encode() for secret in secrets for spelling in spellings(secret.value)}
        self._credentials: set[bytes] = set()

    async def run(self) -> None:
        client, server = self._client.http, self._server.http
        while await self._exchange():
            if client.our_state is h11.SWITCHED_PROTOCOL:
                await self._websocket()
                break
            if {*client.states.values(), *server.states.values()} != {h11.DONE}:
                break
            client.start_next_cycle()
            server.start_next_cycle()
        await self._client.stream.finish()

    async def _exchange(self) -> bool:
        """One request and its reply, at once, as a reply may begin early. False if either side has left."""
        self._sent = asyncio.Event()
        up, down = tasks = asyncio.create_task(self._request()), asyncio.create_task(self._reply())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if (
                up.done()
                and isinstance(up.exception(), OSError)
                and self._server.http.our_state is h11.SEND_BODY
            ):
                await asyncio.wait([down], timeout=1)  # it may have answered and stopped reading
            if not down.done():
                up.result()
                return False
            down.result()
            if self._server.http.their_state not in (h11.DONE, h11.MUST_CLOSE, h11.SWITCHED_PROTOCOL):
                return False
            await self._sent.wait()
            await stop(up)
            return True
        finally:
            forget(up)
            forget(down)

    async def _request(self) -> None:
        try:
            request = await self._client.next_request(self._to)
            if request is None:
                return
            await self._server.send(self._filled(request))
            await self._client.pass_body(self._server)
        finally:
            self._sent.set()
        if self._client.http.trailing_data[0] or await self._client.fill():
            await asyncio.Future()  # a request that is pipelined waits for this reply
        # The client has given up, or only has no more to say. The server judges, as it would without us.
        with suppress(OSError):
            self._server.stream.sock.shutdown(socket.SHUT_WR)
        await asyncio.sleep(HALF_CLOSED_PATIENCE)

    def _filled(self, request: h11.Request) -> h11.Request:
        if request.method.upper() == b"TRACE":
            raise self._to.refusal("TRACE would echo a secret")
        target, headers = checked(request, self._to, self._rules)
        target, headers, self._credentials = fill(target, headers, self._secrets)
        headers = without(headers, b"accept-encoding", b"te", b"sec-websocket-extensions")
        if value_of(request, b"upgrade").lower() != b"websocket":
            headers = without(headers, b"upgrade")
        headers.append((b"Accept-Encoding", b"identity"))
        return h11.Request(method=request.method, target=target, headers=headers)

    def _scrubber(self) -> Scrubber:
        return Scrubber(self._echoes | self._credentials)

    async def _reply(self) -> None:
        while isinstance(head := await self._server.next(), h11.InformationalResponse | h11.Response):
            scrubber, packed = self._scrubber(), self._is_packed(head)
            headers = unfill(head.headers.raw_items(), self._secrets)
            headers = [(scrubber.whole(k), scrubber.whole(v)) for k, v in headers]
            if packed:
                headers = without(headers, b"content-encoding", b"content-length")
            if head.http_version == b"1.0":
                headers = [*without(headers, b"connection"), (b"Connection", b"close")]
            reason = scrubber.whole(head.reason)
            await self._client.send(type(head)(status_code=head.status_code, headers=headers, reason=reason))
            if isinstance(head, h11.Response):
                await self._body(scrubber, packed)
            if head.status_code == 101 or head.status_code >= 200:
                return

    def _is_packed(self, head: h11.InformationalResponse | h11.Response) -> bool:
        """Some servers compress whatever is asked of them."""
        encoding = value_of(head, b"content-encoding").lower()
        if encoding not in (b"", b"identity", b"gzip", b"deflate"):
            raise self._to.refusal("its reply is encoded in a way that cannot be searched for secrets")
        return encoding in (b"gzip", b"deflate")

    async def _body(self, scrubber: Scrubber, packed: bool) -> None:
        unpacker = _Unpacker() if packed else None
        while isinstance(event := await self._server.next(), h11.Data):
            for piece in unpacker.feed(event.data) if unpacker else [event.data]:
                await self._send_data(scrubber.feed(piece))
                await take_turn()  # a little input may make much output
        await self._send_data(scrubber.feed(b"", last=True))
        await self._client.send(h11.EndOfMessage())

    async def _send_data(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            await self._client.send(h11.Data(data))

    async def _websocket(self) -> None:
        async def relay(source: Peer, sink: Peer, frames: FrameScrubber | None) -> None:
            data = source.http.trailing_data[0] or await source.stream.recv()
            while data:
                await sink.stream.send(frames.feed(data) if frames else data)
                data = await source.stream.recv()

        up = asyncio.create_task(relay(self._client, self._server, None))
        down = asyncio.create_task(relay(self._server, self._client, FrameScrubber(self._scrubber())))
        try:
            done, _ = await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await stop(up)
            await stop(down)


class _Unpacker:
    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(GZIP_OR_ZLIB)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """In bounded pieces."""
        while True:
            if self._zlib.eof:  # gzip allows one member after another
                self._zlib = zlib.decompressobj(GZIP_OR_ZLIB)
            piece = self._zlib.decompress(data, CHUNK)
            data = self._zlib.unused_data or self._zlib.unconsumed_tail
            yield piece
            if not data and len(piece) < CHUNK:
                return
