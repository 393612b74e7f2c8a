"""The two TLS contexts of an interception: one that verifies the real server, one that stands in for it."""

import ssl
from functools import cached_property, lru_cache

from dshgate.gateway.egress.authority import Authority
from dshgate.policy.hosts import Host
from dshgate.sandbox_node.jail.kernel import memfd_create

MAX_CERTIFICATES = 64  # kept for each sandbox


class Contexts:
    def __init__(self, authority: dict[str, str], ca_file: str | None) -> None:
        self._authority, self._ca_file = Authority(**authority), ca_file
        self.standing_in_for = lru_cache(MAX_CERTIFICATES)(self._standing_in_for)

    @cached_property
    def verifying(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would turn away many a company's CA
        if self._ca_file:
            context.load_verify_locations(self._ca_file)
        context.set_alpn_protocols(["http/1.1"])
        return context

    def _standing_in_for(self, host: Host) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(memfd_create("certificate"), "wb", buffering=0) as file:  # ssl loads only from a path
            file.write(self._authority.issue(host))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
