"""HologramAgent's vault: which values the kernel filled into a call, and how to hide them again.

The kernel replaces each `@{alias}` between its two tool stages, so comparing a call's arguments in the
two shows the values without ever asking the vault for them. A vault maps "@{alias}" to its value. Where
nothing shows where a value ends, it maps the text around the aliases to the text that took its place.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

REFERENCE = re.compile(r"(@\{[A-Za-z0-9_]{1,64}\})")
PIECE = 3  # characters; so many in a row from a value of unknown bounds are hidden
HIDDEN = "***"
_KERNELS_OWN = "@{sec_"  # how the kernel names the values that it stores


def learn_aliases(before: Any, after: Any) -> dict[str, str]:
    """The vault entries that turn the arguments `before` into the arguments `after`."""
    vault: dict[str, str] = {}
    # A string with one alias can be read in one way only, so those go first and settle the others.
    for template, filled in sorted(_filled_strings(before, after), key=lambda pair: pair[0].count("@{")):
        vault |= _align(template, filled, vault)
    return {alias: value for alias, value in vault.items() if value and value != alias}


def _filled_strings(before: Any, after: Any) -> Iterator[tuple[str, str]]:
    pending = [(before, after)]
    while pending:
        old, new = pending.pop()
        if isinstance(old, dict) and isinstance(new, dict):
            pending += [(value, new.get(key)) for key, value in old.items()]
        elif isinstance(old, list) and isinstance(new, list):
            pending += zip(old, new, strict=False)
        elif isinstance(old, str) and isinstance(new, str) and old != new and REFERENCE.search(old):
            yield old, new


def _align(template: str, filled: str, known: Mapping[str, str]) -> dict[str, str]:
    """Each alias's value, if the string can be read in one way only. Else the stretch that holds them all."""
    head, *rest = REFERENCE.split(_fill(template, known))
    if not rest:
        return {} if head == filled else {template: filled}
    *middle, tail = rest
    if not filled.startswith(head) or not filled[len(head) :].endswith(tail):
        return {template: filled}  # something else has edited the string too
    stretch, gaps = filled[len(head) : len(filled) - len(tail)], middle[1::2]
    values = _split(stretch, gaps)
    backwards = _split(stretch[::-1], [gap[::-1] for gap in reversed(gaps)])
    found = dict(zip(middle[::2], values, strict=False))
    if values == [value[::-1] for value in reversed(backwards)] and _fill("".join(middle), found) == stretch:
        return found
    # Once this stretch is an alias again, the known values in it must be aliases too.
    return {mask("".join(middle), known): stretch}


def _fill(template: str, vault: Mapping[str, str]) -> str:
    return REFERENCE.sub(lambda match: vault.get(match[0], match[0]), template)


def _split(text: str, gaps: list[str]) -> list[str]:
    """At the first place where each gap can stand. Empty if one is missing."""
    values, start = [], 0
    for gap in gaps:
        if (end := text.find(gap, start + 1)) < 0:
            return []
        values.append(text[start:end])
        start = end + len(gap)
    return [*values, text[start:]]


def mask(value: Any, vault: Mapping[str, str]) -> Any:
    """A copy of a JSON value with each vault value, also as JSON spells it, replaced by its alias."""
    if not vault:
        return value
    pieces: set[str] = set()
    for alias, secret in vault.items():
        if not REFERENCE.fullmatch(alias):
            pieces |= _pieces(_spellings(secret)) - _pieces(REFERENCE.split(alias)[::2])
    hide = _hider(vault, partial(_hide_pieces, pieces) if pieces else str)
    return _map_strings(value, hide, hide)


def mask_arguments(arguments: Mapping[str, Any], vault: Mapping[str, str]) -> dict[str, Any]:
    """Only what the kernel fills: whole values, and no key. A guard must still find `command` and read it."""
    return dict(_map_strings(dict(arguments), _hider(vault, str), str) if vault else arguments)


def _spellings(secret: str) -> set[str]:
    return {secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]} - {""}


def _hider(vault: Mapping[str, str], between: Callable[[str], str]) -> Callable[[str], str]:
    aliases = {text: alias for alias, secret in vault.items() for text in (alias, *_spellings(secret))}
    pattern = re.compile(f"({'|'.join(map(re.escape, sorted(aliases, key=len, reverse=True)))})")
    return lambda text: "".join(
        aliases[part] if n % 2 else between(part) for n, part in enumerate(pattern.split(text))
    )


def _pieces(texts: Iterable[str]) -> set[str]:
    return {text[at : at + PIECE] for text in texts for at in range(len(text) - PIECE + 1)}


def _hide_pieces(pieces: set[str], text: str) -> str:
    parts: list[str] = []
    end = 0
    for at in range(len(text)):
        if text[at : at + PIECE] in pieces:
            if at > end or not parts:
                parts += text[end:at], HIDDEN
            end = at + PIECE
    return "".join(parts) + text[end:]


def _map_strings(item: Any, on_text: Callable[[str], str], on_key: Callable[[str], str]) -> Any:
    if isinstance(item, str):
        return on_text(item)
    if isinstance(item, dict):
        return {on_key(key): _map_strings(inner, on_text, on_key) for key, inner in item.items()}
    return [_map_strings(inner, on_text, on_key) for inner in item] if isinstance(item, list) else item


def keeps_references(original: str, rewritten: str, vault: Mapping[str, str]) -> bool:
    """A rewrite may drop a vault reference, but not add one or move one.

    The model would copy it into a call, where the kernel would fill it in. Each must stay within the word
    that held it, and those words in their order. Git's `stash@{0}` has the same form, and is no reference.
    """

    def refers(word: str) -> bool:
        return any(each in vault or each.startswith(_KERNELS_OWN) for each in REFERENCE.findall(word))

    if "@{" not in rewritten:
        return True
    remaining = filter(refers, original.split())
    return all(word in remaining for word in filter(refers, rewritten.split()))
