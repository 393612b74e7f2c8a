"""Reaching a granted destination: one resolution, whose checked answers are the addresses dialled."""

import asyncio
import base64
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import h11

from dshgate.gateway.egress.machine import own_addresses
from dshgate.gateway.egress.proxy import Proxy
from dshgate.gateway.egress.rules import LOCALHOST, Destination, Rules
from dshgate.gateway.egress.wire import Wire
from dshgate.policy.hosts import Address, is_loopback, parse_address

ANSWER_LIFE = 30.0  # seconds
MAX_ANSWERS = 1024  # names remembered
RESOLVERS = 8  # threads for each sandbox, so that its slow names delay no other's
CONNECT_PATIENCE = 30.0  # seconds in all
ADDRESS_PATIENCE = 3.0  # seconds for each address but the last


class Dialler:
    def __init__(self, rules: Rules, proxy: Proxy | None) -> None:
        self._rules, self._proxy = rules, proxy
        self._threads = ThreadPoolExecutor(RESOLVERS)
        self._answers: dict[str, tuple[float, asyncio.Future[list[Address]]]] = {}

    async def dial(self, to: Destination) -> Wire:
        """Raises Denied or OSError."""
        async with asyncio.timeout(CONNECT_PATIENCE):
            if self._proxy and self._proxy.carries(to.host, to.port):
                return await self._tunnel(self._proxy, to)
            if isinstance(to.host, str) and is_loopback(to.host):
                return await _connect(LOCALHOST, to.port)
            answers = await self._resolve(to.host) if isinstance(to.host, str) else [to.host]
            return await _connect(self._rules.usable(to, answers, own_addresses), to.port)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _resolve(self, name: str) -> list[Address]:
        expiry, lookup = self._answers.get(name, (0.0, None))
        if lookup is None or expiry < time.monotonic() or (lookup.done() and lookup.exception()):
            if len(self._answers) >= MAX_ANSWERS:
                self._answers.clear()
            deadline = time.monotonic() + CONNECT_PATIENCE
            lookup = asyncio.get_running_loop().run_in_executor(self._threads, _look_up, name, deadline)
            # Its dial may be gone by the time that it fails.
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._answers[name] = time.monotonic() + ANSWER_LIFE, lookup
        return await asyncio.shield(lookup)

    async def _tunnel(self, proxy: Proxy, to: Destination) -> Wire:
        try:
            wire = await _connect(await self._resolve(proxy.host), proxy.port)
        except OSError as error:
            raise to.refusal(f"the proxy {proxy} cannot be reached: {error.strerror}") from None
        try:
            status = await _ask_proxy(wire, proxy, to)
            if not 200 <= status < 300:
                raise to.refusal(f"the proxy {proxy} answered {status}")
        except BaseException:
            wire.close()
            raise
        return wire


def _look_up(name: str, deadline: float) -> list[Address]:
    if time.monotonic() > deadline:  # its dial has given up; else slow names would queue without end
        raise TimeoutError
    answers = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(parse_address(str(answer[4][0]).partition("%")[0]) for answer in answers))


async def _connect(addresses: Sequence[Address], port: int) -> Wire:
    """Each in turn, with the families alternating so that a dead IPv6 route costs one wait."""
    first = [address for address in addresses if address.version == addresses[0].version]
    other = [address for address in addresses if address.version != addresses[0].version]
    *early, last = first[:1] + other[:1] + first[1:] + other[1:]
    for address in early:
        try:
            async with asyncio.timeout(ADDRESS_PATIENCE):
                return await _connect_one(address, port)
        except OSError:
            continue
    return await _connect_one(last, port)


async def _connect_one(address: Address, port: int) -> Wire:
    wire = Wire(socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6))
    try:
        await wire.connect((str(address), port))
    except BaseException:
        wire.close()
        raise
    return wire


async def _ask_proxy(wire: Wire, proxy: Proxy, to: Destination) -> int:
    headers = [("Host", str(to))]
    if proxy.login:
        headers.append(("Proxy-Authorization", "Basic " + base64.b64encode(proxy.login.encode()).decode()))
    http = h11.Connection(h11.CLIENT)
    await wire.send(http.send(h11.Request(method="CONNECT", target=str(to), headers=headers)))
    http.send(h11.EndOfMessage())
    try:
        while not isinstance(event := http.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                http.receive_data(await wire.recv())
    except h11.RemoteProtocolError:
        raise to.refusal(f"the proxy {proxy} did not answer in HTTP") from None
    wire.unread(http.trailing_data[0])  # a server that speaks first may have begun
    return event.status_code
