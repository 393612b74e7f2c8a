"""A FastMCP proxy for the server that the arguments start, in its fastest documented form: one reused session."""

import asyncio
import sys

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy


async def main():
    async with Client(StdioTransport(sys.argv[1], sys.argv[2:])) as backend:
        await create_proxy(backend).run_async(show_banner=False, log_level="ERROR")


asyncio.run(main())
