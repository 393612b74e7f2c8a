"""One connection from a sandbox to a granted destination, from its first bytes to its last."""

import asyncio
import ssl
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import h11

from dshgate.gateway.egress import opening
from dshgate.gateway.egress.dial import Dialler
from dshgate.gateway.egress.http1 import Peer, checked
from dshgate.gateway.egress.intercept import Interception
from dshgate.gateway.egress.opening import Protocol
from dshgate.gateway.egress.rules import Destination, Rules
from dshgate.gateway.egress.secrets import Secret
from dshgate.gateway.egress.wire import TlsWire, Wire, duplex, stop
from dshgate.policy.hosts import is_loopback

if TYPE_CHECKING:
    from dshgate.gateway.egress.tls import Contexts

LINE_PATIENCE = 0.25  # seconds for the rest of a first line, after which it is passed on but still watched
WATCHED_WRITES = 8  # of a protocol in the clear, in which STARTTLS is looked for
HANDSHAKE_PATIENCE = 30.0  # seconds
HTTP2_PREFACE = b"PRI * HTTP/2.0"
SWITCHING = b"HTTP/1.1 101"


class _Upgrading(Exception):
    """Stops both directions, since the reply to this request must be read."""


class Passage:
    """The server is dialled before the client is read, since in some protocols it speaks first."""

    def __init__(
        self,
        client: Wire,
        server: Wire,
        to: Destination,
        rules: Rules,
        dialler: Dialler,
        contexts: Callable[[], "Contexts"],
    ) -> None:
        self.client, self.server, self._to = client, server, to
        self._rules, self._dialler, self._contexts = rules, dialler, contexts
        self._used = False

    async def run(self) -> None:
        """Raises Denied, or OSError if either side breaks off."""
        try:
            secrets = self._rules.secrets_for(self._to, self.server.dialled)
            if not (secrets and await self._intercept(secrets)):
                await self._relay()
        except opening.Malformed as error:
            raise self._to.refusal(f"it cannot be read safely: {error}") from None
        except (h11.ProtocolError, zlib.error):
            # Their messages quote the bytes, which may hold a secret.
            raise ConnectionAbortedError("the HTTP was malformed or cut short") from None

    async def _relay(self) -> None:
        upward = self._upward()
        while True:
            try:
                return await duplex(self.client, self.server, upward, self.server.splice_to(self.client))
            except _Upgrading as upgrading:
                switched = await self._ask_to_switch(*upgrading.args)
            upward = self.client.splice_to(self.server) if switched else self._requests()

    async def _intercept(self, secrets: list[Secret]) -> bool:
        """False, with nothing consumed, where no secret may be filled in."""
        if await self._server_speaks_first():
            return False
        protocol = await self._protocol()
        if protocol is Protocol.HTTP and is_loopback(self._to.host):
            await Interception(self.client, self.server, self._to, self._rules, secrets).run()
            return True
        if protocol is not Protocol.TLS:
            return False
        await self._check_hello()
        server = TlsWire(self.server, self._contexts().verifying, str(self._to.host))
        client = TlsWire(self.client, self._contexts().standing_in_for(self._to.host))
        async with asyncio.timeout(HANDSHAKE_PATIENCE):
            try:
                await server.handshake()
            except ssl.SSLCertVerificationError as error:
                cure = "egress.ca_file adds an authority"
                raise self._to.refusal(f"its certificate fails: {error.verify_message}; {cure}") from None
            await client.handshake()
        await Interception(client, server, self._to, self._rules, secrets).run()
        return True

    async def _server_speaks_first(self) -> bool:
        async def peek(wire: Wire) -> None:
            wire.unread(await wire.recv())

        client, server = (asyncio.create_task(peek(wire)) for wire in (self.client, self.server))
        try:
            done, _ = await asyncio.wait([client, server], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await stop(client)
            await stop(server)
        return client not in done

    async def _protocol(self) -> Protocol:
        """Reads without consuming."""
        data = await self.client.recv()
        try:
            while (protocol := opening.protocol_of(data, self._to.port)) is Protocol.UNDECIDED and data:
                async with asyncio.timeout(LINE_PATIENCE):
                    more = await self.client.recv()
                if not more:
                    break
                data += more
        except TimeoutError:
            pass
        self.client.unread(data)
        if data.startswith(HTTP2_PREFACE) and (
            is_loopback(self._to.host) or not isinstance(self._to.host, str)
        ):
            return Protocol.OTHER  # gRPC in the clear, where the grant is of the address itself
        return protocol

    async def _check_hello(self) -> None:
        """Reads without consuming."""
        data = b""
        while more := await self.client.recv():
            data += more
            try:
                name = opening.server_name(data)
            except opening.Incomplete:
                continue
            if name is not None:
                self._rules.check_name(self._to, "TLS name", name)
            return self.client.unread(data)
        raise ConnectionAbortedError("the ClientHello was cut short")

    async def _upward(self) -> None:
        protocol = await self._protocol()
        if protocol is Protocol.HTTP:
            return await self._requests()
        if protocol is Protocol.TLS:
            await self._check_hello()
        else:
            if protocol is Protocol.UNDECIDED:
                await self._pass_first_line()
            await self._watch_for_tls()
        return await self.client.splice_to(self.server)

    async def _pass_first_line(self) -> None:
        """A pause must not turn TLS or HTTP into something that goes unread."""
        line = b""
        while data := await self.client.recv():
            line += data
            protocol = opening.protocol_of(line, self._to.port)
            if protocol in (Protocol.TLS, Protocol.HTTP):
                raise self._to.refusal(f"it paused within the first bytes of {protocol.name}")
            if protocol is Protocol.OTHER:
                return self.client.unread(data)
            await self.server.send(data)
        return None

    async def _watch_for_tls(self) -> None:
        for _ in range(WATCHED_WRITES):
            data = await self.client.recv()
            if opening.starts_hello(data):
                self.client.unread(data)
                return await self._check_hello()
            await self.server.send(data)
        return None

    async def _requests(self) -> None:
        """Plain HTTP. Requests are read and written afresh; replies are spliced, so each is parsed alone."""
        while True:
            reader = Peer(self.client, h11.SERVER)
            request = await reader.next_request(self._to)
            if request is None:
                return await self.server.finish()
            target, headers = checked(request, self._to, self._rules)
            head = h11.Request(method=request.method, target=target, headers=headers)
            if any(name == b"upgrade" for name, _ in head.headers):
                raise _Upgrading(reader, head, request)
            await self._forward(reader, head, request)

    async def _forward(self, reader: Peer, head: h11.Request, request: h11.Request) -> None:
        writer, self._used = Peer(self.server, h11.CLIENT), True
        version = b" HTTP/%b\r\n" % request.http_version  # h11 writes only 1.1
        await self.server.send(writer.http.send(head).replace(b" HTTP/1.1\r\n", version, 1))
        await reader.pass_body(writer)
        self.client.unread(reader.http.trailing_data[0])

    async def _ask_to_switch(self, reader: Peer, head: h11.Request, request: h11.Request) -> bool:
        """Bytes go unread only once the server has agreed to leave HTTP."""
        await asyncio.sleep(0)  # the cancelled direction lets go of the server
        if self._used:
            # Only on a fresh connection is the next thing to arrive surely the reply to this request.
            self.server.close()
            self.server = await self._dialler.dial(self._to)
        await self._forward(reader, head, request)
        reply = b""
        while len(reply) < len(SWITCHING) and (more := await self.server.recv()):
            reply += more
        self.server.unread(reply)
        return reply.startswith(SWITCHING)
