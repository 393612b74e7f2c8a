"""This machine's own addresses, which are near however public they look."""

import socket
import struct
from collections.abc import Iterator
from ipaddress import ip_address

from dshgate.policy.hosts import Address

RTM_NEWADDR, RTM_GETADDR, NLM_F_REQUEST_DUMP, NLMSG_DONE = 20, 22, 0x301, 3
IFA_ADDRESS, IFA_LOCAL = 1, 2
MESSAGE, ATTRIBUTE = struct.Struct("IH10x"), struct.Struct("HH")  # each begins with its length and its kind
IFADDRMSG = bytes(8)


def own_addresses() -> set[Address]:
    """ip address show. Asked afresh each time, as they come and go."""
    found: set[Address] = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        size = MESSAGE.size + len(IFADDRMSG)
        netlink.send(struct.pack("IHH8x", size, RTM_GETADDR, NLM_F_REQUEST_DUMP) + IFADDRMSG)
        while True:
            for kind, body in _parts(netlink.recv(65536), MESSAGE):
                if kind == NLMSG_DONE:
                    return found
                if kind != RTM_NEWADDR:
                    raise OSError(0, "this machine's addresses cannot be listed")
                attributes = dict(_parts(body[len(IFADDRMSG) :], ATTRIBUTE))
                packed = attributes.get(IFA_LOCAL) or attributes.get(IFA_ADDRESS, b"")
                if len(packed) in (4, 16):
                    found.add(ip_address(packed))


def _parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        length, kind = header.unpack_from(data, at)
        yield kind, data[at + header.size : at + length]
        at += (length + 3) & ~3
