"""The gateway's side of egress. It reads no network traffic: it hands sockets to a process that does.

That process starts when a sandbox with a grant is attached, or when one without first tries the
network. The gateway keeps every socket, so after a crash the next packet starts another process.
"""

import asyncio
import itertools
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from dshgate.gateway.egress import layout
from dshgate.gateway.egress.addresses import AddressBook
from dshgate.gateway.egress.channel import MAX_MESSAGE, Message
from dshgate.gateway.egress.proxy import Proxy
from dshgate.gateway.egress.secrets import Secrets
from dshgate.gateway.egress.worker import Worker, any_readable
from dshgate.gateway.errors import BadUsage, GatewayError, LaunchFailed
from dshgate.policy.hosts import Endpoint, HostGrant, is_loopback

if TYPE_CHECKING:
    from dshgate.gateway.trust.audit import Audit
    from dshgate.policy.models import EgressSettings, Grants, Policy

RESTART_PAUSE = 0.5  # seconds, so that a process that cannot start does not take a core


class Egress:
    def __init__(self, settings: "EgressSettings", audit: "Audit") -> None:
        self.settings = settings
        self.audit = audit
        self.links: dict[int, Link] = {}
        self.worker: Worker | None = None
        self._numbers = itertools.count()

    def link(
        self, plugin: str, grants: "Grants", secrets: Secrets, denied: Callable[[str, str], None]
    ) -> "Link":
        """For one launch of one sandbox."""
        return Link(self, next(self._numbers), plugin, grants, secrets, denied)

    def started(self) -> Worker:
        if self.worker is None:
            self.worker = Worker(self._receive, self._lost)
        return self.worker

    async def close(self) -> None:
        for link in list(self.links.values()):
            link.close()
        if self.worker and self.worker.awake:
            await self.worker.flush(None)
        if self.worker:
            self.worker.end()
            self.worker = None

    def _receive(self, message: Message) -> None:
        link = self.links.get(message.get("link", -1))
        if message["do"] == "record":
            self.audit.record("connection", **message["fields"])
        elif link and message["do"] == "denied":
            link.denied(message["kind"], message["target"])
        elif link and message["do"] == "socket":
            link.lend_socket()

    def _lost(self) -> None:
        assert self.worker
        status, self.worker = self.worker.end(), None
        self.audit.record("egress", status=f"ended with {status}; it starts again when it is needed")
        for link in self.links.values():
            link.orphan()


class Link:
    """One sandbox's way out. `network`, `files` and `env` go to the launcher, and hold no secret."""

    def __init__(
        self,
        egress: Egress,
        number: int,
        plugin: str,
        grants: "Grants",
        secrets: Secrets,
        denied: Callable[[str, str], None],
    ) -> None:
        self.denied = denied
        self._egress, self._number, self._grants = egress, number, grants
        self._inside: Sequence[socket.socket] = ()
        self._outside: list[socket.socket] = []
        self._worker: Worker | None = None
        self._lending: set[asyncio.Task[None]] = set()
        self.expiry = float("inf")  # of its certificate authority, by the wall clock
        book = AddressBook(grants.network)
        self.network = {"listeners": layout.listeners(grants.network, grants.listen, book)}
        self.files = layout.resolver_files(grants.network, book)
        self.env: dict[str, str] = {}
        self._order: Message = {
            "do": "open",
            "link": number,
            "plugin": plugin,
            "network": [str(grant) for grant in grants.network],
            "listen": [str(endpoint) for endpoint in grants.listen],
            "secrets": [asdict(secret) for secret in secrets.held],
        }
        if grants.network:
            self._prepare_way_out(egress.settings, secrets)
        if len(orjson.dumps(self._order)) > MAX_MESSAGE:
            raise BadUsage(f"the hosts and secrets of {plugin} come to more than {MAX_MESSAGE} bytes")

    def _prepare_way_out(self, settings: "EgressSettings", secrets: Secrets) -> None:
        proxy = _proxy_for(settings, self._grants)
        trusted = _read_authorities(settings.ca_file) if settings.ca_file else b""
        self._order["proxy"] = proxy and asdict(proxy)
        self._order["ca_file"] = settings.ca_file and str(settings.ca_file)
        self._order["fake_ip"] = [str(network) for network in settings.fake_ip]
        if any(secret.hosts for secret in secrets.held):
            from dshgate.gateway.egress.authority import CLOCK_SLACK, LIFETIME, Authority

            authority = Authority.create()
            self._order["authority"] = asdict(authority)
            self.expiry = time.time() + (LIFETIME - CLOCK_SLACK).total_seconds()
            trusted += authority.certificate.encode()
        files, self.env = layout.trust(trusted, for_programs=bool(self._grants.exec))
        self.files |= files

    @property
    def expired(self) -> bool:
        """The sandbox's certificate authority is about to run out, so the sandbox must start afresh."""
        return time.time() > self.expiry

    async def attach(
        self, sockets: Sequence[socket.socket], new_socket: Callable[[], Awaitable[socket.socket]]
    ) -> None:
        """Takes over `sockets`, which `jail.network.configure` made from `network`."""
        self._inside, self._new_socket = sockets, new_socket
        self._loop = asyncio.get_running_loop()
        self._egress.links[self._number] = self
        try:
            for endpoint in self._grants.listen:
                self._outside.append(_listen(endpoint))
        except LaunchFailed:
            self.close()
            raise
        if self._grants.network or self._grants.listen:
            self._hand_over()
        else:
            self._watch()

    async def settle(self) -> None:
        """Returns once every refusal so far has been passed to `denied`."""
        unread = any_readable(self._inside)
        if unread and not self._worker:
            self._hand_over()
        if self._worker and (unread or self._worker.awake):
            await self._worker.flush(self._number)

    def close(self) -> None:
        if self._egress.links.pop(self._number, None) is None:
            return
        if self._worker:
            self._worker.channel.send({"do": "close", "link": self._number})
        self._unwatch()
        for sock in self._outside:
            sock.shutdown(socket.SHUT_RDWR)  # frees the port now, though the process has a copy
        for sock in self._sockets():
            sock.close()
        self._inside, self._outside, self._worker = (), [], None

    def orphan(self) -> None:
        """The process has ended."""
        if self._worker:
            self._worker = None
            self._loop.call_later(RESTART_PAUSE, self._watch)

    def lend_socket(self) -> None:
        """Someone has reached a `listen` port, and the process needs a socket inside to pass them on."""

        async def lend(worker: Worker | None) -> None:
            # If the sandbox has ended there is no answer, and the link is about to close.
            with suppress(OSError, GatewayError), await self._new_socket() as sock:
                if worker and worker is self._worker:
                    worker.channel.send({"do": "socket", "link": self._number}, [sock.fileno()])

        task = self._loop.create_task(lend(self._worker))
        self._lending.add(task)
        task.add_done_callback(self._lending.discard)

    def _sockets(self) -> list[socket.socket]:
        return [*self._inside, *self._outside]

    def _watch(self) -> None:
        for sock in () if self._worker else self._sockets():
            self._loop.add_reader(sock.fileno(), self._hand_over)

    def _unwatch(self) -> None:
        for sock in self._sockets():
            if sock.fileno() >= 0:
                self._loop.remove_reader(sock.fileno())

    def _hand_over(self) -> None:
        self._unwatch()
        self._worker = self._egress.started()
        self._worker.channel.send(self._order, [sock.fileno() for sock in self._sockets()])


def _proxy_for(settings: "EgressSettings", grants: "Grants") -> Proxy | None:
    leaves = any(grant.host is None or not is_loopback(grant.host) for grant in grants.network)
    return Proxy.chosen(settings.proxy) if leaves else None


def _listen(endpoint: Endpoint) -> socket.socket:
    family = socket.AF_INET if endpoint.address.version == 4 else socket.AF_INET6
    try:
        return socket.create_server((str(endpoint.address), endpoint.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise LaunchFailed(f"cannot listen on {endpoint}: {cause}") from None


def _read_authorities(path: Path) -> bytes:
    """Certificates alone, for the file may also hold a key."""
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(path)
        text = path.read_text("latin-1")
    except OSError as error:
        cause = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise BadUsage(f"egress.ca_file {path}: {cause}") from None
    bodies = (piece.partition(ssl.PEM_FOOTER)[0] for piece in text.split(ssl.PEM_HEADER)[1:])
    return "".join(f"{ssl.PEM_HEADER}{body}{ssl.PEM_FOOTER}\n" for body in bodies).encode("latin-1")


def egress_flags(policy: "Policy", grants: "Grants") -> list[str]:
    """What a deployer should know about these grants. Raises BadUsage for those that cannot work."""
    layout.listeners(grants.network, grants.listen, AddressBook(grants.network))
    flags = []
    if grants.network and policy.egress.ca_file:
        _read_authorities(policy.egress.ca_file)
    if proxy := _proxy_for(policy.egress, grants):
        flags.append(
            f"connections go through the proxy {proxy}, so whether a granted name leads to a private "
            "address is for that proxy to check"
        )
    if any(grant.host is None for grant in grants.network):
        flags.append("network: public lets it send whatever it can read to anyone")
    flags += [
        f"listen: {endpoint} can be reached from other machines"
        for endpoint in grants.listen
        if not endpoint.address.is_loopback
    ]
    for name, rule in grants.secrets.items():
        if rule.reveal:
            flags.append(f"the secret {name} is revealed: the plugin has its value, and can send it on")
        elif any(host.host is None for host in rule.hosts):
            flags.append(f"the secret {name} is filled in for any public host, so the plugin can send it on")
        flags += [
            f"the secret {name} is for {host}, which network does not grant"
            for host in rule.hosts
            if not any(_overlap(host, grant) for grant in grants.network)
        ]
    return flags


def _overlap(one: HostGrant, other: HostGrant) -> bool:
    def reaches(wide: HostGrant, narrow: HostGrant) -> bool:
        return wide.host == narrow.host or (narrow.host is not None and wide.covers(narrow.host))

    return bool(set(one.ports) & set(other.ports)) and (reaches(one, other) or reaches(other, one))
