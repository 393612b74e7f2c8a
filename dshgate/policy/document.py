"""YAML text as a bounded tree that remembers where each value stands, and values as YAML text.

An unquoted scalar stays text until a key's type asks for something else, so `no`, `1.10` and `1:30`
are never misread. The tree is built from libyaml's events, without recursion.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

MAX_DEPTH = 48
MAX_ALIASED = 200_000  # values that aliases may add; 64 characters of text count as one more

_PARSER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_BASED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NEEDS_NO_QUOTES = re.compile(r"(?:[^\W\d]|\.{1,2}/|~/|/|\.[^\W\d])(?:[\w./@+-]|:(?=[\w@./]))*")
_WORDS_OF_YAML = frozenset({"null", "true", "false", "yes", "no", "on", "off", "y", "n", ".inf", ".nan"})
_SLIPS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"(^ *|:)[\xa0\u3000]": "this line has a no-break or full-width space; use a plain one",
    r"^[^:]*：": "this line has a full-width colon; use a plain one, with a space after it",
    r"^ *[\w-]+:[^\s:]\S*\s*$": "put a space after the colon",
    r"^```": "take out the Markdown fence",
}


class Unquoted(str):
    """A scalar written without quotes, which may stand for a number or a boolean."""

    __slots__ = ()


class BadYaml(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(slots=True)
class Node:
    """A value and its place. `value` holds plain data, with aliases and `<<` already expanded."""

    value: Any
    line: int
    start: int
    end: int
    key: "Node | None" = None
    children: "dict[str | int, Node]" = field(default_factory=dict)  # as written; none for an alias
    flow: bool = False
    size: int = 1
    height: int = 0

    def nearest(self, path: tuple[str | int, ...]) -> "Node":
        """The deepest node on this path that the text spells out."""
        node = self
        for part in path:
            if part not in node.children:
                break
            node = node.children[part]
        return node


@dataclass(slots=True)
class _Open:
    node: Node
    anchor: str | None
    key: Node | None = None  # in a mapping: the key that waits for its value


class _Builder:
    def __init__(self) -> None:
        self.root: Node | None = None
        self.duplicates: list[tuple[int, tuple[str | int, ...], int]] = []
        self._open: list[_Open] = []
        self._anchors: dict[str, Node] = {}
        self._aliased = 0

    def feed(self, event: Any) -> None:
        node = Node(None, event.start_mark.line + 1, event.start_mark.index, event.end_mark.index)
        if isinstance(event, yaml.ScalarEvent):
            node.value = self._scalar(event, node.line)
            node.size += len(event.value) // 64
            self._attach(node, event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._begin(node, event)
        elif isinstance(event, yaml.CollectionEndEvent):
            self._finish(node.end)
        elif isinstance(event, yaml.AliasEvent):
            self._alias(node, str(event.anchor))
        elif isinstance(event, yaml.DocumentStartEvent) and self.root is not None:
            raise BadYaml(node.line, "a second YAML document starts here; a policy is one document")

    def _scalar(self, event: yaml.ScalarEvent, line: int) -> Any:
        if event.tag == "tag:yaml.org,2002:js":
            return {"__jsExpr": event.value}  # dsh's own spelling; only the sandbox evaluates it
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise BadYaml(line, f"the tag {event.tag} has no meaning here; put text in quotes")
        if event.style or event.tag:
            return event.value
        return None if event.value in _NULLS else Unquoted(event.value)

    def _begin(self, node: Node, event: yaml.CollectionStartEvent) -> None:
        if event.tag:
            raise BadYaml(node.line, f"the tag {event.tag} has no meaning here")
        self._check_depth(node)
        node.value = {} if isinstance(event, yaml.MappingStartEvent) else []
        node.flow = bool(event.flow_style)
        self._open.append(_Open(node, event.anchor))

    def _finish(self, end: int) -> None:
        closed = self._open.pop()
        node = closed.node
        node.end = end if node.flow else next(reversed(node.children.values())).end
        if "<<" in node.children:
            merged = node.value.pop("<<")
            for other in merged if isinstance(merged, list) else [merged]:
                if not isinstance(other, dict):
                    raise BadYaml(node.children["<<"].line, "`<<` takes a mapping or a list of mappings")
                node.value = other | node.value
        self._attach(node, closed.anchor)

    def _alias(self, node: Node, anchor: str) -> None:
        if (target := self._anchors.get(anchor)) is None:
            raise BadYaml(node.line, f"*{anchor} names no earlier anchor; put a pattern in quotes")
        node.value, node.size, node.height = target.value, target.size, target.height
        self._aliased += node.size
        if self._aliased > MAX_ALIASED:
            raise BadYaml(node.line, f"aliases expand to more than the limit of {MAX_ALIASED:,} values")
        self._check_depth(node)
        self._attach(node, None)

    def _check_depth(self, node: Node) -> None:
        if len(self._open) + node.height >= MAX_DEPTH:
            raise BadYaml(node.line, f"nested deeper than the limit of {MAX_DEPTH} levels")

    def _attach(self, node: Node, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = node
        if not self._open:
            self.root = node
            return
        top = self._open[-1]
        parent = top.node
        parent.size += node.size
        parent.height = max(parent.height, node.height + 1)
        if isinstance(parent.value, list):
            parent.children[len(parent.value)] = node
            parent.value.append(node.value)
        elif top.key is None:
            if not isinstance(node.value, str):
                raise BadYaml(node.line, "a key must be text; put it in quotes")
            top.key = node
        else:
            name, node.key, node.line = str(top.key.value), top.key, top.key.line
            if name in parent.children:
                path = tuple(o.key.value if o.key else len(o.node.value) for o in self._open)
                self.duplicates.append((node.line, path, parent.children[name].line))
            parent.children[name], parent.value[name], top.key = node, node.value, None


def read_document(text: str) -> tuple[Node, list[tuple[int, tuple[str | int, ...], int]]]:
    """The root, and each duplicate key as (line, path, line of the first). Raises BadYaml."""
    builder = _Builder()
    try:
        for event in yaml.parse(text, _PARSER):
            builder.feed(event)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise BadYaml(line, f"YAML does not allow the character U+{error.character:04X}") from None
    return builder.root or Node(None, 1, 0, 0), builder.duplicates


def _syntax_error(text: str, error: yaml.MarkedYAMLError) -> BadYaml:
    mark, context = error.problem_mark, error.context_mark
    message = f"not valid YAML: {error.problem}"
    if error.context and context:
        message += f" {error.context} that starts on line {context.line + 1}"
    line = mark.line + 1 if mark else 1
    if "alias" in (error.context or ""):
        return BadYaml(line, message + '; put a pattern that starts with * in quotes, like "*"')
    # The parser often stumbles one line after the cause.
    for number, source in reversed(list(enumerate(text.split("\n"), 1))[max(line - 2, 0) : line]):
        for pattern, cure in _SLIPS.items():
            if re.search(pattern, source.partition("#")[0]):
                return BadYaml(number, f"not valid YAML: {cure}")
    return BadYaml(line, message)


def as_json(value: Any) -> Any:
    """The value with unquoted scalars typed as YAML 1.2, and so dsh, types them."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value in _BOOLEANS:
        return _BOOLEANS[value]
    if _INTEGER.fullmatch(value) or _BASED_INTEGER.fullmatch(value):
        if len(value) > 40 or abs(number := int(value, 10 if _INTEGER.fullmatch(value) else 0)) > 1 << 53:
            raise ValueError(f"JavaScript cannot hold the number {value[:40]} exactly; put it in quotes")
        return number
    if _FLOAT.fullmatch(value):
        if math.isinf(float(value)):
            raise ValueError(f"the number {value[:40]} is too large; put text in quotes")
        return float(value)
    return str(value)


def inline(value: Any) -> str:
    """The value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inline(key)}: {inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else str(value).lower()
    if _NEEDS_NO_QUOTES.fullmatch(value) and value.lower() not in _WORDS_OF_YAML:
        return str(value)
    if isinstance(value, Unquoted) and re.fullmatch(r"[\w.+-]+", value):
        return str(value)
    quoted = yaml.safe_dump(str(value), default_style='"', allow_unicode=value.isprintable(), width=1 << 30)
    return quoted.removesuffix("\n")


def block(mapping: dict[str, Any], indent: int = 0) -> str:
    """The mapping as indented lines of YAML, with each list on one line."""
    lines = []
    for key, value in mapping.items():
        rest = f"\n{block(value, indent + 2)}" if value and isinstance(value, dict) else f" {inline(value)}"
        lines.append(f"{' ' * indent}{inline(key)}:{rest}")
    return "\n".join(lines)
