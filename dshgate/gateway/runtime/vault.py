"""HologramAgent's vault: which values the kernel filled into a call, and how to hide them again.

The kernel replaces each `@{alias}` between its two tool stages, so comparing a call's arguments in the
two shows the values without ever asking the vault for them. A vault maps "@{alias}" to its value.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

# Aliases that touch count as one, since nothing shows where the first value ends.
_ALIASES = re.compile(r"((?:@\{[A-Za-z0-9_]{1,64}\})+)")


def learn_aliases(before: Any, after: Any) -> dict[str, str]:
    """The vault entries that turn the arguments `before` into the arguments `after`."""
    vault: dict[str, str] = {}
    # A string with one alias can be read in one way only, so those go first and settle the others.
    for template, filled in sorted(_filled_strings(before, after), key=lambda pair: pair[0].count("@{")):
        found = _align(template, filled, vault)
        # If something else edited the string too, the value is somewhere in it: hide it whole.
        vault |= {template: filled} if found is None else found
    return {alias: value for alias, value in vault.items() if value and value != alias}


def _filled_strings(before: Any, after: Any) -> Iterator[tuple[str, str]]:
    pending = [(before, after)]
    while pending:
        old, new = pending.pop()
        if isinstance(old, dict) and isinstance(new, dict):
            pending += [(value, new.get(key)) for key, value in old.items()]
        elif isinstance(old, list) and isinstance(new, list):
            pending += zip(old, new, strict=False)
        elif isinstance(old, str) and isinstance(new, str) and old != new and _ALIASES.search(old):
            yield old, new


def _align(template: str, filled: str, known: Mapping[str, str]) -> dict[str, str] | None:
    """Each value runs to the next place where the text that follows its alias occurs."""
    head, *rest = _ALIASES.split(template)
    if not filled.startswith(head) or not filled[len(head) :].endswith(rest[-1]):
        return None
    found: dict[str, str] = {}
    start, stop = len(head), len(filled) - len(rest[-1])
    for alias, following in zip(rest[:-2:2], rest[1:-1:2], strict=True):
        value = found.get(alias) or known.get(alias)
        end = filled.find(following, start + len(value or " "), stop)
        if end < 0 or value not in (None, filled[start:end]):
            return None
        found[alias], start = filled[start:end], end + len(following)
    last, value = rest[-2], filled[start:stop]
    return found | {last: value} if (found.get(last) or known.get(last)) in (None, value) else None


def mask(value: Any, vault: Mapping[str, str]) -> Any:
    """A copy of a JSON value with each vault value, also as JSON spells it, replaced by its alias."""
    if not vault:
        return value
    aliases = {
        spelling: alias
        for alias, secret in vault.items()
        for spelling in (
            alias,
            secret,
            json.dumps(secret)[1:-1],
            json.dumps(secret, ensure_ascii=False)[1:-1],
        )
        if spelling
    }
    pattern = re.compile("|".join(map(re.escape, sorted(aliases, key=len, reverse=True))))

    def hide(item: Any) -> Any:
        if isinstance(item, str):
            return pattern.sub(lambda match: aliases[match[0]], item)
        if isinstance(item, dict):
            return {hide(key): hide(inner) for key, inner in item.items()}
        return [hide(inner) for inner in item] if isinstance(item, list) else item

    return hide(value)
