"""What a sandbox is given so that ordinary network code works in it: listeners, files and variables."""

import os
from collections.abc import Sequence
from pathlib import Path

from dshgate.gateway.egress.addresses import AddressBook
from dshgate.gateway.errors import BadUsage
from dshgate.policy.hosts import Endpoint, HostGrant, is_loopback

ANY = "0.0.0.0"
MAX_LISTENERS = 200  # they travel in one message
EXTRA_AUTHORITIES = "/dshgate/authorities.pem"
# Where Debian, Fedora, openSUSE and Alpine keep theirs, and so where their programs look.
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
BUNDLE_VARIABLES = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE")


def listeners(
    grants: Sequence[HostGrant], listen: Sequence[Endpoint], book: AddressBook
) -> list[tuple[str, int]]:
    """Bound to single addresses where those are known, which leaves the port to the plugin's own use."""
    wanted = {
        (ANY if grant.exact is None else book.address_of(grant.exact), port)
        for grant in grants
        for port in grant.ports
    }
    crowded = len(wanted) > MAX_LISTENERS
    merged = {
        (ANY if ":" not in address and (crowded or (ANY, port) in wanted) else address, port)
        for address, port in wanted
    }
    if len(merged) + len(listen) > MAX_LISTENERS:
        raise BadUsage(f"network and listen name more than {MAX_LISTENERS} ports; grant fewer")
    for endpoint in listen:
        if any(port == endpoint.port for _, port in merged):
            raise BadUsage(f"port {endpoint.port} is under both network and listen; listen on another")
    return sorted(merged)


def resolver_files(grants: Sequence[HostGrant], book: AddressBook) -> dict[str, bytes]:
    """Exact names are in the hosts file too, which spares each connection a query."""
    names = [grant.exact for grant in grants if isinstance(grant.exact, str) and not is_loopback(grant.exact)]
    hosts = "127.0.0.1 localhost\n" + "".join(f"{book.address_of(n)} {n}\n" for n in dict.fromkeys(names))
    return {
        "/etc/hosts": hosts.encode(),
        "/etc/nsswitch.conf": b"hosts: files dns\n",
        "/etc/resolv.conf": b"nameserver 127.0.0.1\nsearch .\noptions attempts:4\n",
    }


def trust(extra: bytes, for_programs: bool) -> tuple[dict[str, bytes], dict[str, str]]:
    """Files and variables that add `extra` to what is trusted. Node has the public authorities built in."""
    files, env = {}, {}
    if extra:
        files[EXTRA_AUTHORITIES], env["NODE_EXTRA_CA_CERTS"] = extra, EXTRA_AUTHORITIES
    if for_programs:
        system = next(filter(os.path.isfile, SYSTEM_BUNDLES), None)
        bundle = system or SYSTEM_BUNDLES[0]
        files[bundle] = (Path(system).read_bytes() + b"\n" if system else b"") + extra
        env |= dict.fromkeys(BUNDLE_VARIABLES, bundle)
    return files, env
