"""The addresses that stand for names inside a sandbox. No packet is ever sent to one."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network

from dshgate.policy.hosts import Host, HostGrant, is_loopback, parse_address

# Assigned, so a plugin's own guard against private addresses accepts it, but home to no public service.
STAND_INS = IPv4Network("215.64.0.0/10")
MAX_NAMES = 8192  # remembered for each sandbox, beyond those granted exactly


class AddressBook:
    """An address follows from its name, so the gateway and every egress process agree on it."""

    def __init__(self, grants: Sequence[HostGrant]) -> None:
        exact = [grant.exact for grant in grants if grant.exact is not None]
        self._recent: OrderedDict[str, str] = OrderedDict()
        self._fixed: dict[str, Host] = {str(host): host for host in exact if not isinstance(host, str)}
        for name in exact:
            if isinstance(name, str) and not is_loopback(name):
                self._fixed[self._free_address(name)] = name

    def address_of(self, host: Host) -> str:
        if not isinstance(host, str):
            return str(host)
        if is_loopback(host):
            return "127.0.0.1"
        address = self._free_address(host)
        if address not in self._fixed:
            self._recent[address] = host
            self._recent.move_to_end(address)
            if len(self._recent) > MAX_NAMES:
                self._recent.popitem(last=False)
        return address

    def host_at(self, address: str) -> Host | None:
        """What a plugin means by dialling this. None for a stand-in that stands for nothing."""
        if known := self._fixed.get(address) or self._recent.get(address):
            return known
        literal = parse_address(address)
        return None if literal in STAND_INS else literal

    def _free_address(self, name: str) -> str:
        digest = name.encode()
        while True:
            # Hashed anew for each try: a plugin could choose names that make a run of neighbours long.
            digest = hashlib.sha256(digest).digest()
            number = int.from_bytes(digest[:4])
            address = str(IPv4Address(int(STAND_INS.network_address) + number % STAND_INS.num_addresses))
            if (self._fixed.get(address) or self._recent.get(address)) in (None, name):
                return address
