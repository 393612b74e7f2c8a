"""A policy's bytes become a Policy, or one error that lists every problem with its line and key."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dshgate.policy.document import BadYaml, Node, read_document
from dshgate.policy.models import Policy, Section
from dshgate.policy.quantities import MIB
from dshgate.policy.values import did_you_mean

MAX_POLICY_BYTES = MIB
_MAX_PROBLEMS = 100

_MESSAGES = {
    "missing": "this key is required",
    "dict_type": "expected a mapping, like {key: value}",
    "model_type": "expected a mapping, like {key: value}",
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
}


@dataclass(frozen=True, order=True)
class Problem:
    line: int
    key: str
    message: str


class PolicyError(ValueError):
    def __init__(self, path: Path, problems: list[Problem], more: int = 0) -> None:
        self.problems = sorted(problems)
        lines = [": ".join(filter(None, (f"{path}:{p.line}", p.key, p.message))) for p in self.problems]
        super().__init__("\n".join(lines + ([f"and {more} more"] if more else [])))


def parse_policy(data: bytes, path: Path, home: Path) -> Policy:
    try:
        root, duplicates = read_document(_decode(data))
    except BadYaml as error:
        raise PolicyError(path, [Problem(error.line, "", str(error))]) from None
    problems = [
        Problem(line, _dotted(keys), f"duplicate key; the first is on line {first}")
        for line, keys, first in duplicates[:_MAX_PROBLEMS]
    ]
    try:
        policy = Policy.model_validate(root.value, context=(str(path.parent), str(home)), by_name=False)
    except ValidationError as error:
        problems += [_explain(root, details) for details in error.errors()[:_MAX_PROBLEMS]]
        raise PolicyError(path, problems, len(duplicates) + error.error_count() - len(problems)) from None
    if problems:
        raise PolicyError(path, problems, len(duplicates) - len(problems))
    return policy


def _decode(data: bytes) -> str:
    if len(data) > MAX_POLICY_BYTES:
        raise BadYaml(1, "the policy is larger than the limit of 1 MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadYaml(data.count(b"\n", 0, error.start) + 1, "this is not UTF-8; save it as UTF-8") from None


def _dotted(keys: tuple[str | int, ...]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key[:80]}" for key in keys).removeprefix(".")


def _explain(root: Node, error: ErrorDetails) -> Problem:
    keys = tuple(key for key in error["loc"] if key != "[key]")
    kind, given = error["type"], error["input"]
    if kind == "extra_forbidden":
        message = _unknown_key(keys)
    elif kind == "literal_error":
        words = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        message = f"expected one of {', '.join(words)}"
        if isinstance(given, str):
            message += f", not {given[:80]!r}{did_you_mean(given, words)}"
    else:
        message = _MESSAGES.get(kind) or error["msg"].removeprefix("Value error, ")
    node = root.nearest(keys)
    if keys[-1:] == ("action",) and node is root.nearest(keys[:-1]):
        keys = keys[:-1]  # a rule's short form does not spell this key
    return Problem(node.line, _dotted(keys), re.sub(r"(?<=^.{150}).+(?=.{300}$)", "…", message))


def _unknown_key(keys: tuple[str | int, ...]) -> str:
    section, word = _section_at(keys[:-1]), str(keys[-1])
    for key in section.yaml_keys():
        inner = _section_of(section, key)
        if inner and word in inner.yaml_keys() and key != "with":
            return f"unknown key here; it belongs under `{key}`"
    known = section.yaml_keys()
    return "unknown key" + (did_you_mean(word, known) or f"; the keys here are {', '.join(known)}")


def _section_of(parent: type[Section], key: str) -> type[Section] | None:
    """The section that this key's value is, or that its entries are."""
    waiting: list[Any] = [f.annotation for name, f in parent.model_fields.items() if (f.alias or name) == key]
    while waiting:
        kind = waiting.pop()
        if isinstance(kind, type) and issubclass(kind, Section):
            return kind
        waiting.extend(get_args(kind))
    return None


def _section_at(keys: tuple[str | int, ...]) -> type[Section]:
    section: type[Section] = Policy
    while keys:
        field = section.model_fields.get(str(keys[0]))
        section = _section_of(section, str(keys[0])) or section
        keys = keys[1:] if field and field.annotation is section else keys[2:]  # else skip an entry's name
    return section
