"""Everything that the egress process does for one sandbox."""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from ipaddress import ip_network
from typing import TYPE_CHECKING

from dshgate.gateway.egress.addresses import AddressBook
from dshgate.gateway.egress.channel import Channel, Message
from dshgate.gateway.egress.dial import Dialler
from dshgate.gateway.egress.passage import Passage
from dshgate.gateway.egress.proxy import Proxy
from dshgate.gateway.egress.reports import Reports
from dshgate.gateway.egress.rules import Denied, Destination, Rules
from dshgate.gateway.egress.secrets import Secret
from dshgate.gateway.egress.turns import Turns, own_turns
from dshgate.gateway.egress.wire import Wire, Work, duplex
from dshgate.policy.hosts import Endpoint, HostGrant, is_loopback

if TYPE_CHECKING:
    from dshgate.gateway.egress.tls import Contexts

MAX_CONNECTIONS = 256  # at once, for each sandbox, outward and inward each
MAX_PACKET = 4096  # bytes
MAX_BACKLOG = 512  # packets that are read before a flush is answered
PAUSE = 1.0  # seconds for which a listener rests when there are no descriptors


class Station:
    def __init__(self, channel: Channel, order: Message, descriptors: list[int]) -> None:
        self._channel, self._link = channel, order["link"]
        grants = [HostGrant.parse(text) for text in order["network"]]
        secrets = [Secret(**secret) for secret in order["secrets"]]
        self._endpoints = [Endpoint.parse(text) for text in order["listen"]]
        self._book = AddressBook(grants)
        self._rules = Rules(grants, secrets, [ip_network(text) for text in order.get("fake_ip", ())])
        self._dialler = Dialler(self._rules, Proxy(**order["proxy"]) if order.get("proxy") else None)
        self._contexts = cache(partial(_load_contexts, order))
        self._reports = Reports(channel, self._link, order["plugin"], secrets)
        self._turns = Turns()
        self._outward: set[asyncio.Task[None]] = set()
        self._inward: set[asyncio.Task[None]] = set()
        self._lent: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._sockets = [socket.socket(fileno=fd) for fd in descriptors]
        self._dns, self._refusals, *listeners = self._sockets
        self._watch(self._dns, self._answer_query)
        self._watch(self._refusals, self._note_refusal)
        inside = len(listeners) - len(self._endpoints)
        for listener, endpoint in zip(listeners, [None] * inside + [*self._endpoints], strict=True):
            self._watch(listener, partial(self._accept, listener, endpoint))

    def lend(self, descriptor: int) -> None:
        self._lent.put_nowait(socket.socket(fileno=descriptor))

    def flush(self) -> None:
        for read in (self._answer_query, self._note_refusal):
            for _ in range(MAX_BACKLOG):
                if not read():
                    break
        self._reports.flush()

    def close(self) -> None:
        self.flush()
        for task in (*self._outward, *self._inward):
            task.cancel()
        for sock in self._sockets:
            self._loop.remove_reader(sock.fileno())
            sock.close()
        while not self._lent.empty():
            self._lent.get_nowait().close()
        self._dialler.close()

    def _watch(self, sock: socket.socket, handler: Callable[[], object]) -> None:
        if sock.fileno() >= 0:
            sock.setblocking(False)
            self._loop.add_reader(sock.fileno(), handler)

    def _answer_query(self) -> bool:
        try:
            packet, sender = self._dns.recvfrom(MAX_PACKET)
        except OSError:
            return False
        from dshgate.gateway.egress.names import answer  # slow to import, and exact names need no query

        if reply := answer(packet, self._address_of):
            with suppress(OSError):
                self._dns.sendto(reply, sender)
        return True

    def _address_of(self, name: str) -> str:
        """A name that is not granted gets one too: dialling it fails, and shows which port was wanted."""
        if not (is_loopback(name) or self._rules.knows(name)):
            self._reports.looked_up(name)
        return self._book.address_of(name)

    def _note_refusal(self) -> bool:
        """The sandbox's kernel has turned a connection away. This only explains."""
        try:
            packet, (address, _) = self._refusals.recvfrom(MAX_PACKET)
        except OSError:
            return False
        port = int.from_bytes(packet[(packet[0] & 0x0F) * 4 :][:2])
        if all(endpoint.port != port for endpoint in self._endpoints):
            try:
                self._destination(address, port)
            except Denied as denied:
                self._reports.denied(denied.kind, denied.target)
        return True

    def _destination(self, address: str, port: int) -> Destination:
        host = self._book.host_at(address)
        if host is None:
            raise Denied("connection", f"{address}:{port} (no name has that address now; look it up again)")
        return self._rules.destination(host, port)

    def _accept(self, listener: socket.socket, endpoint: Endpoint | None) -> None:
        try:
            client = Wire(listener.accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.EINVAL):  # it would stay readable
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(PAUSE, self._watch, listener, partial(self._accept, listener, endpoint))
            return
        tasks = self._inward if endpoint else self._outward
        if len(tasks) >= MAX_CONNECTIONS:
            self._reports.denied("connection", f"number {MAX_CONNECTIONS + 1} (no more may be open at once)")
            client.close(reset=True)
            return
        work = self._carry_in(client, endpoint) if endpoint else self._carry_out(client)
        task = self._loop.create_task(self._guarded(work))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: client.close(reset=True))  # unless it has ended well

    async def _guarded(self, work: Work) -> None:
        own_turns.set(self._turns)
        try:
            await work
        except Denied as denied:
            self._reports.denied(denied.kind, denied.target)
        except OSError:
            pass  # one side broke off, and the other learns it from the reset

    async def _carry_out(self, client: Wire) -> None:
        address, port = client.sock.getsockname()[:2]
        to = self._destination(address, port)
        try:
            server = await self._dialler.dial(to)
        except OSError as error:
            self._reports.connection(str(to), f"failed: {error.strerror or 'no answer in time'}")
            raise
        self._reports.connection(str(to), "opened")
        passage = Passage(client, server, to, self._rules, self._dialler, self._contexts)
        try:
            await passage.run()
            client.close()
            passage.server.close()
        finally:
            passage.server.close(reset=True)

    async def _carry_in(self, client: Wire, endpoint: Endpoint) -> None:
        self._reports.connection(str(endpoint), "accepted")
        server = await self._reach_plugin(endpoint)
        try:
            await duplex(client, server, client.splice_to(server), server.splice_to(client))
            client.close()
            server.close()
        finally:
            server.close(reset=True)

    async def _reach_plugin(self, endpoint: Endpoint) -> Wire:
        """Its server may be bound to loopback, or to the very address that is granted."""
        own = endpoint.address.version == 4 and not endpoint.address.is_unspecified
        for address in dict.fromkeys(["127.0.0.1", *[str(endpoint.address)] * own]):
            self._channel.send({"do": "socket", "link": self._link})
            server = Wire(await self._lent.get())
            try:
                await server.connect((address, endpoint.port))
                return server
            except OSError:
                server.close()
        self._reports.connection(str(endpoint), "failed: it is not listening")
        raise ConnectionRefusedError


def _load_contexts(order: Message) -> "Contexts":
    from dshgate.gateway.egress.tls import Contexts  # slow to import, and only secrets need it

    return Contexts(order["authority"], order["ca_file"])
