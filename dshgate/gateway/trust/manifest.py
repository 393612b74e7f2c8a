"""Bounds what a sidecar says that its plugin registered. Whatever is left out gets a note."""

import re
from collections.abc import Callable
from typing import Any

import orjson

from dshgate.gateway.text import clipped, visible
from dshgate.policy.decisions import spelling_problem
from dshgate.policy.quantities import KIB, MIB, format_size
from dshgate.policy.schemas import tool_validator

HOOKS = ("guard", "tools/pre-execute", "tools/execute", "tools/post-execute", "tools/result")
MAX_ENTRIES = {"tools": 10_000, "skills": 1000, "commands": 1000, "rows": 1000}
MAX_DESCRIPTION = 32 * KIB
MAX_SCHEMA = 256 * KIB
MAX_SKILL = MIB
MAX_DEPTH = 48
MAX_NAME = 200
MAX_NOTES = 100

_Entry = dict[str, Any]


def _depth(value: Any, room: int = MAX_DEPTH) -> int:
    if not isinstance(value, dict | list) or room < 0:
        return 0
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(item, room - 1) for item in items), default=0)


def _bounded(value: Any, what: str, limit: int) -> Any:
    if _depth(value) > MAX_DEPTH:
        raise ValueError(f"its {what} is nested deeper than {MAX_DEPTH} levels")
    try:
        size = len(orjson.dumps(value))
    except orjson.JSONEncodeError as error:
        raise ValueError(f"its {what} cannot be stored: {error}") from None
    if size > limit:
        raise ValueError(f"its {what} is larger than {format_size(limit)}")
    return value


def _text(entry: _Entry, key: str, limit: int) -> str:
    if not isinstance(text := entry.get(key) or "", str):
        raise ValueError(f"its {key} is not text")
    return str(_bounded(text, key, limit))


def _named(entry: _Entry) -> _Entry:
    if not (name := _text(entry, "name", MAX_NAME)) or not name.isprintable():
        raise ValueError("its name is empty or holds control characters")
    return {"name": name, "description": _text(entry, "description", MAX_DESCRIPTION)}


def _tool(entry: _Entry) -> _Entry:
    tool = _named(entry)
    if problem := spelling_problem(tool["name"]):
        raise ValueError(problem)
    parameters = _bounded(entry.get("parameters") or {}, "schema", MAX_SCHEMA)
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError("its parameters are not a JSON Schema of type object")
    tool_validator(parameters := parameters | {"type": "object"})
    return tool | {"parameters": parameters}


def _command(entry: _Entry) -> _Entry:
    command = _named(entry)
    if not re.fullmatch(r"[\w.:-]{1,64}", command["name"]):  # it goes into the policy, where * is a glob
        raise ValueError("a command's name is up to 64 letters, digits, _ . : and -")
    return command


def _skill(entry: _Entry) -> _Entry:
    return _named(entry) | {"content": _text(entry, "content", MAX_SKILL)}


def _row(entry: _Entry) -> _Entry:
    row = {key: _text(entry, key, MAX_NAME) for key in ("id", "name")}
    config = _bounded(entry.get("config"), "config", MAX_SCHEMA)
    return row | {"disabled": bool(entry.get("disabled")), "config": config}


def _list(reply: _Entry, key: str) -> list[Any]:
    if not isinstance(items := reply.get(key) or [], list | tuple):
        raise ValueError(f"`{key}` is not a list")
    return list(items)


def _lines(reply: _Entry, key: str, length: int) -> list[str]:
    lines = (visible(clipped(item, length)) for item in _list(reply, key) if isinstance(item, str))
    return list(dict.fromkeys(lines))


def _entries(reply: _Entry, key: str, fit: Callable[[_Entry], _Entry], notes: list[str]) -> list[_Entry]:
    entries = _list(reply, key)
    if len(entries) > MAX_ENTRIES[key]:
        raise ValueError(f"it registers more than the limit of {MAX_ENTRIES[key]:,} {key}")
    kept: dict[tuple[str, str], _Entry] = {}
    for entry in entries:
        if not isinstance(entry, dict):
            raise ValueError(f"one of its {key} is not an object")
        try:
            fitted = fit(entry)
            if kept.setdefault((fitted.get("id", ""), fitted["name"]), fitted) is not fitted:
                raise ValueError("another has the same name")
        except ValueError as error:
            name = entry["name"] if isinstance(entry.get("name"), str) else ""
            notes.append(visible(f'The {key[:-1]} "{clipped(name, 80)}" is left out: {error}.'))
    return list(kept.values())


def sift(reply: Any) -> _Entry:
    """The manifest's fields, within their bounds. Raises ValueError if the reply is no manifest at all."""
    if not isinstance(reply, dict):
        raise ValueError("the reply is not an object")
    notes: list[str] = []
    # Sorted, so that the order in which late registrations arrive does not show in the lock.
    kept: _Entry = {
        key: sorted(_entries(reply, key, fit, notes), key=lambda entry: str(entry["name"]))
        for key, fit in (("tools", _tool), ("skills", _skill), ("commands", _command))
    }
    kept["rows"] = _entries(reply, "rows", _row, notes)
    try:
        if isinstance(settings := reply.get("settings"), dict):
            kept["settings"] = _bounded(settings, "schema", MAX_SCHEMA)
    except ValueError as error:
        notes.append(f"The settings are not shown: {error}.")
    notes += _lines(reply, "notes", 1000)
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES:] = [f"There are {len(notes) - MAX_NOTES} more notes."]
    # `add` acts on `needs`, so a plugin may name only what dshgate itself carries.
    needs = [need for need in _lines(reply, "needs", MAX_NAME) if re.fullmatch(r"builtin:[a-z0-9-]+", need)]
    return kept | {
        "hooks": [hook for hook in HOOKS if hook in _list(reply, "hooks")],
        "listeners": sorted(_lines(reply, "listeners", MAX_NAME))[:MAX_NOTES],
        "prompt": reply.get("prompt") is True,
        "needs": needs[:MAX_NOTES],
        "notes": notes,
    }
