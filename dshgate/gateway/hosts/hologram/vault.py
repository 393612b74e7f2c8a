"""The values in HA's vault, known here only in order to keep them from plugins.

The kernel fills each `@{alias}` into a call just before the tool gets it, and the stage that shows the
aliases can be skipped. So the vault itself is asked, on every call. A kernel that cannot be asked leaves
one way: to compare a call's arguments before and after the filling.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Any

from dshgate.gateway.errors import Refused
from dshgate.gateway.hosts.hologram.link import KernelError, Link
from dshgate.gateway.hosts.hologram.segment import Field, Segment
from dshgate.gateway.runtime.vault import REFERENCE, learn_aliases

_EXPECTED_CALLS = 256


class Vault:
    def __init__(self, link: Link) -> None:
        self.known: dict[str, str] = {}  # "@{alias}" to its value
        self.needs_stage = False
        self._link = link
        self._listable = False
        self._expected: deque[tuple[str, dict[str, Any]]] = deque(maxlen=_EXPECTED_CALLS)

    async def open(self) -> None:
        try:
            await asyncio.gather(self._list(), self._fill("no alias"))
            self._listable = True
        except KernelError:
            self.needs_stage = True

    async def refresh(self) -> dict[str, str]:
        """An alias is a keyed hash of its value, so each is asked for only once."""
        if not self._listable:
            return self.known
        try:
            references = await self._list()
            known = self.known
            if new := [reference for reference in references if reference not in known]:
                known = known | dict(zip(new, await asyncio.gather(*map(self._fill, new)), strict=True))
        except KernelError as error:
            raise Refused(f"HologramAgent's vault could not be checked for this call: {error}") from None
        self.known = {r: known[r] for r in references if known[r] not in ("", r)}
        return self.known

    async def _list(self) -> list[str]:
        infos = _field(await self._link.request("secrets.list"), "infos")
        return [f"@{{{_field(info, 'alias')}}}" for info in infos or ()]

    async def _fill(self, text: str) -> str:
        return str(_field(await self._link.request("secrets.fill", {"text": text}), "text"))

    async def filled_into(self, name: str, arguments: dict[str, Any]) -> dict[str, str]:
        """The entries whose values these arguments hold, now that the kernel has filled them in."""
        if not (texts := list(strings(arguments))):
            return {}
        self.learn(name, arguments)
        known = await self.refresh()
        whole = "\0".join(texts) if known else ""
        return {reference: value for reference, value in known.items() if value in whole}

    async def expect(self, segment: Segment) -> None:
        """A step of `before_toolcall`, where a call still has its aliases."""
        for call in [] if segment.responded else segment.objects(Field.TOOL_CALLS):
            if any(map(REFERENCE.search, strings(call.get("arguments")))):
                self._expected.append((call.get("name", ""), call["arguments"]))

    def learn(self, name: str, filled: Any) -> None:
        """A call carries no id, so it is compared with each expected one that it could have come from."""
        for expected in [each for each in self._expected if each[0] == name and _could_fill(each[1], filled)]:
            self._expected.remove(expected)
            self.known = self.known | learn_aliases(expected[1], filled)


def _field(answer: Any, key: str) -> Any:
    """Go capitalises the keys of a structure that has no JSON tags."""
    for spelling in (key, key.capitalize()):
        if isinstance(answer, dict) and spelling in answer:
            return answer[spelling]
    raise KernelError(f"its answer has no `{key}`")


def strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item


def _could_fill(template: Any, filled: Any) -> bool:
    """Whether the text around each alias is all there, in order."""
    whole, at = "\0".join(strings(filled)), 0
    for piece in REFERENCE.split("\0".join(strings(template)))[::2]:
        if (at := whole.find(piece, at)) < 0:
            return False
        at += len(piece)
    return True
