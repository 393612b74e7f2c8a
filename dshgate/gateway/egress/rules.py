"""What one plugin may reach. Decisions only: nothing here touches a socket."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from dshgate.gateway.egress.secrets import Secret
from dshgate.gateway.text import clipped, visible
from dshgate.policy.hosts import Address, Host, HostGrant, is_loopback, is_public, join_port, parse_host

LOCALHOST = (IPv4Address("127.0.0.1"), IPv6Address("::1"))
THIS_MACHINE = ("localhost", *LOCALHOST)
USUAL_FAKE_IP = IPv4Network("198.18.0.0/15")


class Denied(Exception):
    """`kind` is "host" where granting `target` would cure it; else "connection", and `target` says why."""

    def __init__(self, kind: str, target: str) -> None:
        super().__init__(target)
        self.kind, self.target = kind, target


@dataclass(frozen=True, slots=True)
class Destination:
    """A host and port that the policy grants. Only `Rules.destination` makes one."""

    host: Host
    port: int

    def __str__(self) -> str:
        return join_port(self.host, self.port)

    def refusal(self, reason: str) -> Denied:
        return Denied("connection", f"{self} ({clipped(visible(reason), 400)})")


class Rules:
    def __init__(
        self,
        grants: Sequence[HostGrant],
        secrets: Sequence[Secret] = (),
        fake_ip: Sequence[IPv4Network | IPv6Network] = (),
    ) -> None:
        self._grants, self._fake_ip = grants, fake_ip
        self._secrets = [(secret, [HostGrant.parse(host) for host in secret.hosts]) for secret in secrets]

    def knows(self, name: str) -> bool:
        return any(grant.covers(name) for grant in self._grants)

    def destination(self, host: Host, port: int) -> Destination:
        if self._allows(host, port):
            return Destination(host, port)
        if host in LOCALHOST:  # inside, that is where every name of this machine leads
            for grant in self._grants:
                if isinstance(grant.host, str) and is_loopback(grant.host) and port in grant.ports:
                    return Destination(grant.host, port)
        raise Denied("host", join_port(host, port))

    def usable(
        self, to: Destination, answers: Sequence[Address], own: Callable[[], Collection[Address]]
    ) -> list[Address]:
        """The answers that may be dialled. A private one spoils the rest, unless one of them is granted.

        Where only `public` grants the destination, this machine's `own` addresses count as private.
        """
        near = () if self._names(to.host, to.port) else own()
        private = [one for one in answers if one in near or not (is_public(one) or self._is_fake(one))]
        granted = [address for address in private if self._grants_address(address, to.port)]
        if private and not granted:
            if private[0] in USUAL_FAKE_IP:
                cure = f"if a VPN answers so, set egress: {{fake_ip: [{USUAL_FAKE_IP}]}}"
                raise to.refusal(f"it resolves to {private[0]}; {cure}")
            raise Denied("host", join_port(private[0], to.port))
        return [address for address in answers if address in granted or address not in private]

    def check_name(self, to: Destination, what: str, text: str) -> None:
        """A name that is spoken on a connection must be the one that was dialled."""
        try:
            named = parse_host(text)
        except ValueError:
            raise to.refusal(f"its {what} is not a host name") from None
        local = is_loopback(to.host) and is_loopback(named)
        if named != to.host and not (local and (named in THIS_MACHINE or self._allows(named, to.port))):
            raise to.refusal(f"its {what} is {named}, which is not the host that was dialled")

    def secrets_for(self, to: Destination, reached: str) -> list[Secret]:
        # `localhost` is either address, but one port of the two may be two users' servers.
        host = parse_host(reached) if to.host == "localhost" else to.host
        names = (host, "localhost") if host in LOCALHOST else (host,)
        return [
            secret
            for secret, grants in self._secrets
            if any(grant.allows(name, to.port) for grant in grants for name in names)
        ]

    def _allows(self, host: Host, port: int) -> bool:
        return any(grant.allows(host, port) for grant in self._grants)

    def _names(self, host: Host, port: int) -> bool:
        return any(grant.host is not None and grant.allows(host, port) for grant in self._grants)

    def _grants_address(self, address: Address, port: int) -> bool:
        return self._names(address, port) or (address in LOCALHOST and self._names("localhost", port))

    def _is_fake(self, address: Address) -> bool:
        never = address.is_loopback or address.is_link_local or address.is_unspecified
        return not never and any(address in network for network in self._fake_ip)
