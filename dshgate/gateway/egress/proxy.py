"""The deployer's upstream proxy, as the policy or the environment names it."""

import os
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from dshgate.gateway.errors import BadUsage
from dshgate.policy.hosts import Host, is_loopback, join_port


@dataclass(frozen=True, slots=True)
class Proxy:
    host: str
    port: int
    login: str = field(repr=False)  # "user:password", or empty
    bypass: str  # as in $NO_PROXY

    @classmethod
    def chosen(cls, configured: str | None) -> "Proxy | None":
        """$NO_PROXY goes with $HTTPS_PROXY, and not with the policy's own proxy. No error repeats the URL."""
        url = _variable("https_proxy") if configured is None else configured
        if url in ("", "none"):
            return None
        origin = "egress.proxy" if configured else "$HTTPS_PROXY"
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port or 80
        except ValueError:
            host = None
        if not host or parts.scheme != "http":
            raise BadUsage(
                f"{origin} must be a proxy that takes CONNECT, written http://[USER:PASS@]HOST:PORT"
            )
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else ""
        return cls(host, port, login, "" if configured else _variable("no_proxy"))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def carries(self, host: Host, port: int) -> bool:
        from urllib import request  # slow to import, and most deployers have no proxy

        bypassed = request.proxy_bypass_environment  # type: ignore[attr-defined]
        return not (is_loopback(host) or bypassed(join_port(host, port), {"no": self.bypass}))


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name) or ""
