"""Hosts, as a policy grants them and as a plugin names them.

Every host string is parsed here, once, into one spelling. What is matched is then what is resolved
and dialled, so no resolver can read a name differently than the matcher did.
"""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address
Host = str | Address  # a str is a name in lower-case ASCII with no last dot

WEB_PORTS = (80, 443)
INSTALLER_PORT = 9876  # whoever reaches it can install code in HologramAgent
PUBLIC = "public"

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")  # resolvers read 127.1 and 0x7f000001 as addresses
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]*:[^\]]*)\]|(?P<host>[^:]*))(?::(?P<port>[^:]*))?")
_GLOBAL_V6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Python may call these global: protocol assignments, 6to4 relays, documentation, Azure's service for guests.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "3fff::/20", "168.63.129.16/32")))


def parse_address(text: str) -> Address:
    address = ip_address(text)
    if isinstance(address, IPv4Address):
        return address
    if address.scope_id:
        raise ValueError(f"{text!r} has a zone, which names an interface and not a host")
    return address.ipv4_mapped or address


def parse_host(text: str) -> Host:
    """An address, or a name in its one spelling. Raises ValueError."""
    if ":" in text:
        return parse_address(text)
    try:
        name = (text if text.isascii() else text.encode("idna").decode()).lower().removesuffix(".")
    except UnicodeError:
        name = ""
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError(f"{text[:300]!r} is not a host name")
    if not _NUMBER.fullmatch(name.rpartition(".")[2]):
        return name
    try:
        return IPv4Address(name)
    except ValueError:
        raise ValueError(f"{text!r} is not an address: write four decimal numbers, as in 10.0.0.1") from None


def split_port(text: str) -> tuple[str, int | None]:
    """`host`, `host:port` or `[v6]:port`, taken apart. Raises ValueError."""
    match = _HOST_AND_PORT.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:300]!r} is not HOST:PORT; an IPv6 address goes in brackets, as in [::1]:80")
    host, port = match["v6"] or match["host"], match["port"]
    if port is None:
        return host, None
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"{port[:20]!r} is not a port from 1 to 65535")
    return host, int(port)


def join_port(host: Host, port: int | None) -> str:
    spelled = f"[{host}]" if isinstance(host, IPv6Address) else str(host)
    return spelled if port is None else f"{spelled}:{port}"


def is_loopback(host: Host) -> bool:
    return host.rpartition(".")[2] == "localhost" if isinstance(host, str) else host.is_loopback


def is_public(address: Address) -> bool:
    """Whether it is a host on the internet. An IPv6 address that carries an IPv4 one is judged as that."""
    if address.is_multicast or any(address in network for network in _NOT_PUBLIC):
        return False
    if isinstance(address, IPv4Address):
        return address.is_global
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if carried := address.ipv4_mapped or address.sixtofour:
        return is_public(carried)
    return address in _GLOBAL_V6 and address.is_global


def _refuse_installer(port: int | None) -> None:
    # On every host, since any name or address may turn out to be this machine.
    if port == INSTALLER_PORT:
        raise ValueError(f"port {port} is HologramAgent's plugin installer and is never granted")


@dataclass(frozen=True, slots=True)
class HostGrant:
    """One host, all names beneath one (`wildcard`), or any public host (`host` is None)."""

    host: Host | None
    port: int | None = None
    wildcard: bool = False

    @classmethod
    def parse(cls, text: str) -> "HostGrant":
        if "/" in text:
            raise ValueError(f"{text!r} is a URL or a range; write one host, as in example.com:8443")
        name, port = split_port(text.strip())
        _refuse_installer(port)
        wildcard = name.startswith("*.")
        if "*" in name.removeprefix("*."):
            raise ValueError(f"{text!r}: a wildcard is written *.example.com, and any public host `public`")
        host = parse_host(name.removeprefix("*."))
        if wildcard and (not isinstance(host, str) or is_loopback(host)):
            raise ValueError(f"{text!r}: a wildcard cannot cover addresses or this machine")
        if not isinstance(host, str) and (host.is_unspecified or host.is_multicast):
            raise ValueError(f"{host} is not one host; this machine is 127.0.0.1")
        if is_loopback(host) and port is None:
            raise ValueError(f"a loopback grant needs its port, as in {join_port(host, 4180)}")
        return cls(None if host == PUBLIC and not wildcard else host, port, wildcard)

    def __str__(self) -> str:
        return "*." * self.wildcard + join_port(PUBLIC if self.host is None else self.host, self.port)

    @property
    def ports(self) -> tuple[int, ...]:
        return WEB_PORTS if self.port is None else (self.port,)

    @property
    def exact(self) -> Host | None:
        """The host, if the grant is of just one."""
        return None if self.wildcard else self.host

    def covers(self, host: Host) -> bool:
        """On some port. What a name resolves to is judged when it is dialled."""
        if self.host is None:
            return "." in host and not is_loopback(host) if isinstance(host, str) else is_public(host)
        if self.wildcard:
            return isinstance(host, str) and host.endswith(f".{self.host}")
        return host == self.host

    def allows(self, host: Host, port: int) -> bool:
        return port in self.ports and self.covers(host)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """An address of this machine and a port, at which a plugin's server can be reached."""

    address: Address
    port: int

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        """A bare port is on 127.0.0.1."""
        text = text.strip()
        name, port = split_port(f"localhost:{text}" if text.isdigit() else text)
        _refuse_installer(port)
        address = parse_host("127.0.0.1" if name == "localhost" else name)
        if isinstance(address, str) or port is None:
            raise ValueError(f"{text!r} is not an address of this machine and a port, as in 127.0.0.1:3080")
        return cls(address, port)

    def __str__(self) -> str:
        return join_port(self.address, self.port)
