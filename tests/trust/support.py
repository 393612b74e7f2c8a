"""What the tests of signatures, approvals and dynamic plugins share."""

import asyncio
import inspect
import re

from dshgate.gateway.cli.signing import open_key
from dshgate.gateway.trust.keys import generate_pair


class Key:
    """A key pair in files. `trust` is the environment in which it is trusted."""

    def __init__(self, site, name):
        self.private = site.root / name
        self.public = self.private.with_suffix(".pub")
        self.private.parent.mkdir(exist_ok=True)
        for path, pem in zip((self.private, self.public), generate_pair(b""), strict=True):
            path.write_bytes(pem)
        self.sign, self.raw = open_key(str(self.private))
        self.trust = {"DSHGATE_TRUST": str(self.public)}


def ids_in(message):
    """The ids of the `dshgate approve` line that a refusal gives."""
    return re.search(r"dshgate approve (.+?) --policy", message)[1].split()


async def until(condition):
    """`eventually`, for a test whose gateway needs the event loop. The condition may be async."""
    async with asyncio.timeout(30):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.02)
