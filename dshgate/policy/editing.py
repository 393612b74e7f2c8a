"""Edits to a policy's text that leave every other byte alone: comments, layout, BOM and line ends.

Each edit is spliced in at the parser's marks, then the result is parsed again and must hold exactly
the intended change.
"""

import codecs
import re
from typing import Any

from dshgate.policy.document import BadYaml, Node, block, inline, read_document

Keys = tuple[str, ...]
_GONE = object()


class EditError(ValueError):
    """The text cannot take the edit without changing something else."""


class PolicyText:
    def __init__(self, data: bytes) -> None:
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        self._text = data.decode("utf-8-sig")
        self._newline = "\r\n" if "\r\n" in self._text else "\n"
        self._root = read_document(self._text)[0]

    def __bytes__(self) -> bytes:
        return self._bom + self._text.encode()

    def get(self, keys: Keys) -> Any:
        value = self._root.value
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def put(self, keys: Keys, value: Any) -> None:
        """Set a key, making the mappings above it as needed."""
        parent, node, rest = self._descend(keys)
        if rest and node.children:
            text = self._with_entry(node, rest[0], _updated(node.value.get(rest[0]), rest[1:], value))
        else:
            text = self._with_value(parent, node, _updated(node.value, rest, value))
        self._accept(text, keys, value)

    def extend(self, keys: Keys, additions: dict[str, Any]) -> None:
        """Merge mappings into what is there, and add to lists the items that they lack."""
        if not isinstance(self.get(keys), dict):
            self.put(keys, additions)
            return
        for key, value in additions.items():
            if isinstance(value, dict):
                self.extend((*keys, key), value)
            elif isinstance(value, list):
                self._append((*keys, key), value)
            else:
                self.put((*keys, key), value)

    def drop(self, keys: Keys) -> None:
        """Take out a key with its value. Comments above and after it stay."""
        parent, node, rest = self._descend(keys)
        if rest or node.key is None:
            text = self._text
        elif parent.flow:
            siblings = list(parent.children.values())
            index = siblings.index(node)
            if (following := siblings[index + 1 : index + 2]) and following[0].key:
                text = self._spliced(node.key.start, following[0].key.start, "")
            else:
                text = self._spliced(siblings[index - 1].end if index else node.key.start, node.end, "")
        else:
            start, end = self._line_start(node.key.start), self._line_end(node.end)
            text = self._text[:start] + re.sub(r"\A\r?\n", "", self._text[end:])
        self._accept(text, keys, _GONE)

    def _append(self, keys: Keys, items: list[Any]) -> None:
        present = self.get(keys) or []
        present = present if isinstance(present, list) else [present]
        if not (items := [item for item in items if item not in present]):
            return
        _, node, rest = self._descend(keys)
        if rest or not node.children or not isinstance(node.value, list):
            self.put(keys, present + items)
            return
        last = node.children[len(present) - 1]
        if node.flow:
            text = self._spliced(last.end, last.end, "".join(f", {inline(item)}" for item in items))
        else:
            dash = self._column(self._text.rindex("-", 0, node.children[0].start))
            text = self._with_lines(last.end, dash, "\n".join(f"{' ' * dash}- {inline(i)}" for i in items))
        self._accept(text, keys, present + items)

    def _descend(self, keys: Keys) -> tuple[Node, Node, Keys]:
        """The deepest node on the way that the text spells out, its parent, and the keys that are left."""
        parent = node = self._root
        while keys and keys[0] in node.children:
            parent, node, keys = node, node.children[keys[0]], keys[1:]
        return parent, node, keys

    def _with_entry(self, mapping: Node, key: str, value: Any) -> str:
        last = next(reversed(mapping.children.values()))
        if mapping.flow:
            return self._spliced(last.end, last.end, f", {inline(key)}: {inline(value)}")
        indent = self._column((last.key or last).start)
        return self._with_lines(last.end, indent, block({key: value}, indent))

    def _with_value(self, parent: Node, node: Node, value: Any) -> str:
        start = len(self._text[: node.start].rstrip(" "))
        if parent.flow or not (value and isinstance(value, dict)):
            space = self._text[start : node.start] or " "
            return self._spliced(start, node.end, space + inline(value))
        indent = self._column((node.key or node).start) + 2
        text = self._with_lines(node.end, indent, block(value, indent))
        return text[:start] + text[node.end :]

    def _with_lines(self, after: int, indent: int, lines: str) -> str:
        """New lines go below `after`'s line, and below the deeper comments that belong to it."""
        end = self._line_end(after)
        if deeper := re.compile(rf"(\r?\n {{{indent + 1},}}#[^\r\n]*)+").match(self._text, end):
            end = deeper.end()
        return self._spliced(end, end, f"\n{lines}".replace("\n", self._newline))

    def _spliced(self, start: int, end: int, new: str) -> str:
        return self._text[:start] + new + self._text[end:]

    def _line_start(self, index: int) -> int:
        return self._text.rfind("\n", 0, index) + 1

    def _column(self, index: int) -> int:
        return index - self._line_start(index)

    def _line_end(self, index: int) -> int:
        index = len(self._text[:index].rstrip())  # a block scalar's end lies past its blank lines
        end = re.compile(r"[\r\n]").search(self._text, index)
        return end.start() if end else len(self._text)

    def _accept(self, text: str, keys: Keys, value: Any) -> None:
        try:
            written = value if value is _GONE else read_document(f"[{inline(value)}]")[0].value[0]
            root, duplicates = read_document(text)
            if not duplicates and _pruned(root.value) == _pruned(_updated(self._root.value, keys, written)):
                self._text, self._root = text, root
                return
        except BadYaml:
            pass
        raise EditError(
            f"{'.'.join(keys)} cannot be edited without changing another key, as when it is shared "
            "through a YAML anchor; edit it by hand"
        )


def _updated(data: Any, keys: Keys, value: Any) -> Any:
    if not keys:
        return value
    mapping = data if isinstance(data, dict) else {}
    changed = mapping | {keys[0]: _updated(mapping.get(keys[0]), keys[1:], value)}
    return {key: item for key, item in changed.items() if item is not _GONE}


def _pruned(data: Any) -> Any:
    """A block mapping that loses its last key reads as null."""
    return ({key: _pruned(item) for key, item in data.items()} or None) if isinstance(data, dict) else data
