"""A plugin's secrets: where their values come from, what the plugin sees, and how echoes are removed."""

import base64
import hashlib
import json
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, quote_plus

from dshgate.gateway.errors import LaunchFailed, Refused

if TYPE_CHECKING:
    from dshgate.policy.models import SecretRule

MAX_BYTES = 16 * 1024  # more than any server takes in a header
SHORTEST_BASE64 = 8  # characters; a shorter piece would match ordinary text
CREDENTIALS = "$CREDENTIALS_DIRECTORY"
# What encoders leave as it is: the strictest, Python's, encodeURIComponent, encodeURI, and a URL's password.
_URL_SAFE = ("", "/", "!'()*", "!#$&'()*+,/:;=?@", "!$%&'()*+,")
_ESCAPE = re.compile("%[0-9A-F]{2}")
_HTML_IN_JSON = {ord(mark): f"\\u{ord(mark):04x}" for mark in "<>&"}  # as Go writes it


@dataclass(frozen=True, slots=True)
class Secret:
    """`hosts` is empty for a revealed secret, which is scrubbed but never filled in."""

    name: str
    value: str = field(repr=False)
    hosts: tuple[str, ...] = ()
    header: str | None = None
    query: str | None = None


def placeholder(name: str) -> str:
    """The same at every launch, since a plugin may store it. Knowing it gives nothing."""
    return "dshgate_placeholder_" + hashlib.sha256(name.encode()).hexdigest()[:20]


def spellings(value: str) -> set[str]:
    """The value as it is, in a URL, in JSON, and inside either kind of base64 at each alignment."""
    in_form = quote_plus(value), quote_plus(value, "*").replace("~", "%7E")  # Python's, and URLSearchParams
    in_url = {*in_form, *(quote(value, safe) for safe in _URL_SAFE)}
    in_url |= {_ESCAPE.sub(lambda escape: escape[0].lower(), text) for text in in_url}
    in_json = {json.dumps(value, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}
    in_json |= {text.translate(_HTML_IN_JSON) for text in in_json}
    found = {value, *in_url, *in_json}
    for offset in range(3):
        padded = bytes(offset) + value.encode()
        own = base64.b64encode(padded)[-(-offset * 4 // 3) : len(padded) * 4 // 3].decode()
        if len(own) >= SHORTEST_BASE64:
            found |= {own, own.replace("+", "-").replace("/", "_")}
    return found | {text.replace("/", "\\/") for text in in_json}  # as PHP writes JSON


def secret_path(rule: "SecretRule") -> Path | None:
    """None for a secret from the environment, and for a systemd credential outside its service."""
    if rule.from_file is None:
        return None
    first, _, rest = str(rule.from_file).partition("/")
    if first != CREDENTIALS:
        return Path(rule.from_file)
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(folder, rest) if folder else None


def _read_file(name: str, rule: "SecretRule") -> bytes:
    path = secret_path(rule)
    if path is None:
        raise LaunchFailed(f"the secret {name} is missing: {CREDENTIALS} is not set (see LoadCredential=)")
    # systemd shares a credential with its service by an ACL, whose mask shows as the group's bits.
    others = stat.S_IROTH | (0 if str(rule.from_file).startswith(CREDENTIALS) else stat.S_IRGRP)
    try:
        with open(path, "rb", opener=lambda file, flags: os.open(file, flags | os.O_NONBLOCK)) as file:
            mode = os.fstat(file.fileno()).st_mode
            if not stat.S_ISREG(mode):
                raise LaunchFailed(f"the secret {name} is missing: {path} is not a regular file")
            if mode & others:
                raise Refused(f"the secret {name} is refused: others can read {path}; run chmod 600 on it")
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LaunchFailed(f"the secret {name} is missing: {path}: {error.strerror}") from None


def _read(name: str, rule: "SecretRule") -> Secret:
    if rule.from_env:
        data, origin = os.fsencode(os.environ.get(rule.from_env, "")), f"${rule.from_env} is unset or"
    else:
        data, origin = _read_file(name, rule), f"{rule.from_file} is"
    if len(data) > MAX_BYTES:
        raise Refused(f"the secret {name} is longer than {MAX_BYTES} bytes")
    try:
        value = data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeError:
        raise Refused(f"the secret {name} is not UTF-8 text") from None
    if not value.strip():
        raise LaunchFailed(f"the secret {name} is missing: {origin} empty")
    if rule.reveal:
        return Secret(name, value)
    if not value.isprintable():
        raise Refused(f"the secret {name} has a line break or a control character, which HTTP cannot carry")
    header = rule.header or (None if rule.query else "Authorization")
    return Secret(name, value.strip(), tuple(map(str, rule.hosts)), header, rule.query)


class Secrets:
    """`visible` is what goes into the sandbox; `held` stays outside it."""

    def __init__(self, visible: dict[str, str], held: tuple[Secret, ...] = ()) -> None:
        self.visible = visible
        self.held = held
        # In lower case too, which is how a value comes back that was put into a host's name.
        self._names = {text: s.name for s in held for text in (*spellings(s.value), s.value.lower())}
        self._echo = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))

    @classmethod
    def load(cls, rules: Mapping[str, "SecretRule"]) -> "Secrets":
        held = tuple(_read(name, rule) for name, rule in rules.items())
        return cls({s.name: s.value if rules[s.name].reveal else placeholder(s.name) for s in held}, held)

    @classmethod
    def placeholders_only(cls, rules: Mapping[str, "SecretRule"]) -> "Secrets":
        return cls({name: placeholder(name) for name in rules})

    def __bool__(self) -> bool:
        return bool(self.held)

    def scrub(self, text: str) -> str:
        # A substring search is many times faster than the pattern, and nearly all text is clean.
        if not any(spelling in text for spelling in self._names):
            return text
        return self._echo.sub(lambda echo: f"[secret {self._names[echo[0]]}]", text)
