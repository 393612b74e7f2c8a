"""A sandbox's network: one loopback device, on which every address is local.

Nothing leads out of the namespace. The sockets made here are passed to the gateway, so a plugin that
dials any address reaches the gateway, itself or nothing. This runs at every launch, before the
capabilities are dropped, and so imports only what the launcher has loaded anyway.
"""

import _socket
import ctypes
import fcntl
import struct

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
SO_ATTACH_FILTER = 26
IP_FREEBIND = 15
RTM_NEWROUTE, RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, RTA_OIF = 24, 255, 3, 254, 2, 4
NLM_F_REQUEST_ACK_CREATE = 0x405
LOOPBACK_INDEX = 1
BACKLOG = 512

# Classic BPF. The kernel answers a SYN to a closed port with RST+ACK at sequence 0, from the address
# and port that were dialled: so the gateway can name each refusal without listening on every port.
REFUSALS_ONLY = (
    (0xB1, 0, 0, 0),  # x = the length of the IP header
    (0x50, 0, 0, 13),  # the TCP flags
    (0x15, 0, 3, 0x14),  # RST+ACK, or drop
    (0x40, 0, 0, 4),  # the sequence number
    (0x15, 0, 1, 0),  # zero, or drop
    (0x06, 0, 0, 80),  # keep the headers
    (0x06, 0, 0, 0),  # drop
)
_CODE = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in REFUSALS_ONLY))
_PROGRAM = struct.pack("HP", len(REFUSALS_ONLY), ctypes.addressof(_CODE))


def configure(network: dict[str, list[tuple[str, int]]]) -> list[int]:
    """Returns the DNS socket, the refusal socket, and one listener for each of `network["listeners"]`."""
    dns = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(dns.fileno(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    if not network:
        dns.close()
        return []
    _make_every_address_local(_socket.AF_INET)
    if any(":" in address for address, _ in network["listeners"]):
        _make_every_address_local(_socket.AF_INET6)
    dns.bind(("0.0.0.0", 53))
    sockets = [dns, _watch_refusals(), *(_listen(*where) for where in network["listeners"])]
    return [sock.detach() for sock in sockets]


def _make_every_address_local(family: int) -> None:
    """ip route add local default dev lo"""
    route = struct.pack("8BI", family, 0, 0, 0, RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL, 0)
    route += struct.pack("HHI", 8, RTA_OIF, LOOPBACK_INDEX)
    netlink = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)
    netlink.send(struct.pack("IHHII", 16 + len(route), RTM_NEWROUTE, NLM_F_REQUEST_ACK_CREATE, 0, 0) + route)
    (error,) = struct.unpack_from("i", netlink.recv(256), 16)
    netlink.close()
    if error:
        raise OSError(-error, "the sandbox's route could not be added")


def _watch_refusals() -> _socket.socket:
    sock = _socket.socket(_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_TCP)
    sock.setsockopt(_socket.SOL_SOCKET, SO_ATTACH_FILTER, _PROGRAM)
    return sock


def _listen(address: str, port: int) -> _socket.socket:
    sock = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET, _socket.SOCK_STREAM)
    if ":" in address:
        sock.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 1)
        sock.setsockopt(_socket.IPPROTO_IP, IP_FREEBIND, 1)  # IPv6 binds by interface address, not by route
    # Loopback has no congestion, and where BBR is the default its pacing takes a third of the throughput.
    sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_CONGESTION, b"reno")
    sock.bind((address, port))
    sock.listen(BACKLOG)
    return sock
