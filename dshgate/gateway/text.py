"""Untrusted text, made safe to show to a person or a model."""

import re
import unicodedata

_BEYOND_PRINTABLE_ASCII = re.compile(r"[^ -~]")
# Control, format (bidi marks, zero widths), surrogate, line and paragraph separators.
_INVISIBLE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def visible(text: str, keep: str = "") -> str:
    """Escape control and format characters, except those in `keep`. Stripping would hide them."""
    if text.isprintable():
        return text

    def escape(match: re.Match[str]) -> str:
        char = match[0]
        if char in keep or unicodedata.category(char) not in _INVISIBLE:
            return char
        return char.encode("unicode_escape").decode()

    return _BEYOND_PRINTABLE_ASCII.sub(escape, text)


def clipped(text: str, limit: int) -> str:
    """At most `limit` characters, with a cut marked."""
    return text if len(text) <= limit else text[: limit - 1] + "…"
