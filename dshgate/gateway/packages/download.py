"""HTTP GETs that are bounded in size, time and redirects, through the deployer's proxy and authorities."""

import asyncio
import os
import ssl
import urllib.request
from collections.abc import Callable
from typing import Any

import certifi
import httpx

from dshgate import __version__
from dshgate.gateway.errors import BadUsage, Refused
from dshgate.gateway.packages import limits
from dshgate.policy.models import EgressSettings

_ATTEMPTS = 3
_LOOPBACK = "localhost,127.0.0.1,::1"


class NotFound(Refused):
    """The server answered, and does not have it."""


def _listed(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if item]


def _authorities(egress: EgressSettings, npm: dict[str, Any]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for file in _listed(
        [certifi.where(), egress.ca_file, npm.get("cafile"), os.getenv("NODE_EXTRA_CA_CERTS")]
    ):
        try:
            context.load_verify_locations(file)
        except OSError as error:
            raise BadUsage(f"the certificate authorities in {file} cannot be read: {error}") from None
    for certificate in _listed(npm.get("ca")):
        context.load_verify_locations(cadata=certificate)
    return context


def _shown(url: httpx.URL | str) -> str:
    """Without the password, or the signed query of a redirect."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None))


class Downloader:
    def __init__(self, egress: EgressSettings, npm: dict[str, Any]) -> None:
        self._npm = npm
        self._tls = _authorities(egress, npm)
        environment = urllib.request.getproxies_environment()
        chosen = egress.proxy or npm.get("https-proxy") or npm.get("proxy") or environment.get("https")
        plain = chosen or environment.get("http")
        self._proxies = {} if egress.proxy == "none" else {"https": chosen, "http": plain}
        self._direct = ",".join(_listed([_LOOPBACK, environment.get("no"), *_listed(npm.get("noproxy"))]))
        self._clients: dict[str | None, httpx.AsyncClient] = {}
        self._slots = asyncio.Semaphore(limits.DOWNLOADS_AT_ONCE)

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def get(self, url: str, take: Callable[[bytes], object], limit: int, accept: str = "") -> None:
        """Hand the body to `take`, piece by piece. Only metadata, which has an `accept`, may be gzipped."""
        try:
            shown = _shown(url)
        except httpx.InvalidURL as error:
            raise Refused(f"a download's URL is not valid: {error}") from None
        try:
            async with self._slots, asyncio.timeout(limits.DOWNLOAD_SECONDS):
                response = await self._follow(httpx.URL(url), accept)
                try:
                    await _drain(response, take, limit, decode=bool(accept))
                finally:
                    await response.aclose()
        except (TimeoutError, httpx.TimeoutException):
            raise Refused(
                f"{shown} was too slow: a download may take {limits.DOWNLOAD_SECONDS} s, "
                f"and be silent for {limits.SILENCE_SECONDS} s"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cure = "; name its authority in `egress.ca_file`" if "CERTIFICATE_VERIFY" in str(error) else ""
            raise Refused(f"{shown} cannot be downloaded: {error or type(error).__name__}{cure}") from None

    async def _follow(self, url: httpx.URL, accept: str) -> httpx.Response:
        for _ in range(limits.MAX_REDIRECTS + 1):
            response = await self._send(url, accept)
            if response.status_code == httpx.codes.OK:
                return response
            await response.aclose()
            if not response.has_redirect_location:
                kind = NotFound if response.status_code == httpx.codes.NOT_FOUND else Refused
                raise kind(f"{_shown(url)} answered {response.status_code} {response.reason_phrase}")
            previous, url = url, url.join(response.headers["location"])
            if url.scheme not in ("https", previous.scheme):
                raise Refused(f"{_shown(previous)} redirects to {_shown(url)}, which is not https")
        raise Refused(f"{_shown(url)} is more than {limits.MAX_REDIRECTS} redirects away")

    async def _send(self, url: httpx.URL, accept: str) -> httpx.Response:
        client = self._client(url)
        headers = {"accept": accept or "*/*", "accept-encoding": "gzip" if accept else "identity"}
        request = client.build_request("GET", url, headers=headers | self._credentials(url))
        for attempt in range(1, _ATTEMPTS):
            response = await client.send(request, stream=True)
            if not (response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS):
                return response
            await response.aclose()
            await asyncio.sleep(attempt / 4)
        return await client.send(request, stream=True)

    def _credentials(self, url: httpx.URL) -> dict[str, str]:
        """npm's for the longest `//host/path/` that the URL is under, so none follows a redirect away."""
        place = f"//{url.netloc.decode()}{url.path}"
        while (place := place.rpartition("/")[0]) != "/":
            for key, scheme in (("_authToken", "Bearer"), ("_auth", "Basic")):
                if secret := self._npm.get(f"{place}/:{key}") or self._npm.get(f"{place}:{key}"):
                    return {"authorization": f"{scheme} {secret}"}
        return {}

    def _client(self, url: httpx.URL) -> httpx.AsyncClient:
        direct = urllib.request.proxy_bypass_environment(url.netloc.decode(), {"no": self._direct})  # type: ignore[attr-defined]
        proxy = None if direct else self._proxies.get(url.scheme)
        if proxy not in self._clients:
            self._clients[proxy] = httpx.AsyncClient(
                proxy=self._proxy(proxy) if proxy else None,
                verify=self._tls,
                trust_env=False,
                timeout=limits.SILENCE_SECONDS,
                headers={"user-agent": f"dshgate/{__version__}"},
            )
        return self._clients[proxy]

    def _proxy(self, address: str) -> httpx.Proxy:
        url = httpx.URL(address if "://" in address else f"http://{address}")
        if url.scheme not in ("http", "https"):
            raise BadUsage(f"the proxy {_shown(url)} is not an HTTP proxy; name one in `egress.proxy`")
        return httpx.Proxy(url, ssl_context=self._tls if url.scheme == "https" else None)


async def _drain(response: httpx.Response, take: Callable[[bytes], object], limit: int, decode: bool) -> None:
    too_large = Refused(f"{_shown(response.url)} is larger than the limit of {limit >> 20} MiB")
    if int(response.headers.get("content-length", 0)) > limit:
        raise too_large
    if response.headers.get("content-encoding", "gzip") not in ("gzip", "identity"):
        raise Refused(f"{_shown(response.url)} came in an encoding that was not asked for")
    async for chunk in response.aiter_bytes() if decode else response.aiter_raw():
        limit -= len(chunk)
        if limit < 0:
            raise too_large
        take(chunk)
