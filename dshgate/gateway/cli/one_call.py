"""A gateway that lives for one call, and the printing of its result."""

import argparse
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dshgate.gateway import startup
from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.runtime.messages import Caller, CallResult
from dshgate.gateway.state import State
from dshgate.sandbox_node.jail import process

if TYPE_CHECKING:
    from dshgate.gateway.runtime.gateway import Gateway

JSON_ON_FAILURE: dict[str, Any] = {"ok": False, "text": "", "content": [], "denials": []}


def run(args: argparse.Namespace, act: Callable[["Gateway", Caller], Awaitable[CallResult]]) -> int:
    path = policy_path(args)
    process.launcher()  # it boots on another core while the imports below load

    with startup.loading():
        import asyncio

        from dshgate.gateway.runtime.gateway import Gateway

    async def call() -> int:
        async with Gateway(path, State.from_environment()) as gateway:
            gateway.facilities.echo = lambda plugin, line: console.warn(f"[{plugin}] {line}")
            result = await act(gateway, Caller("cli"))
            _print(result, args.json)
        return result.status

    return asyncio.run(call())


def _print(result: CallResult, as_json: bool) -> None:
    if as_json:
        denials = [asdict(denial) for denial in result.denials]
        console.print_json(
            {"ok": result.ok, "text": result.text, "content": result.content, "denials": denials}
        )
        return
    show = console.say if result.status <= 1 else lambda text: console.warn(f"dshgate: {text}")
    for block in result.content:
        show(
            block["text"].removesuffix("\n")
            if block["type"] == "text"
            else f"[an {block['mimeType']}; --json gives its data]"
        )
    if result.denials:
        console.warn(result.advice)
