"""HologramAgent's calls and results as dsh's own tools would have them, since that is what hooks match.

Arguments are built afresh from those that HologramAgent reads. Otherwise a model could put a harmless
`file_path` beside the real `path`, and a guard would judge the wrong one.
"""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DSH_NAMES = {
    "cmd_run": "bash",
    "files_read": "read",
    "files_write": "write",
    "files_edit": "edit",
    "files_ls": "glob",
}
_HOLOGRAM_NAMES = {dsh: hologram for hologram, dsh in DSH_NAMES.items()}
# A terminal runs commands too, so it must not be a way around a guard of `bash`. The argument that holds one:
_TERMINAL_COMMANDS = {"terminal_create": "command", "terminal_write": "input"}
DSH_NAMES |= dict.fromkeys(_TERMINAL_COMMANDS, "bash")
_HOLOGRAM_PREFIX = "dsh_"

_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,12})?)(ms|s|m|h)")
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_COMMAND_FIELDS = frozenset({"status", "stdout", "stderr", "exit_code", "command", "error"})
_READ_FIELDS = frozenset({"content", "size", "lines"})
_READ_FOOTER = re.compile(
    r"\n\n\[(?:Showing lines \d+-\d+ of \d+\. Use offset=\d+ to continue\.|\d+ lines total)\]\Z"
)
_READ_ENVELOPE = re.compile(
    r"<path>[^\n]*</path>\n<type>file</type>\n<content>\n(.*)\n\n\([^\n]*\)\n</content>", re.S
)
_LINE_NUMBER = re.compile(r"^\d+: ", re.M)


@dataclass(frozen=True, slots=True)
class Folders:
    """What HologramAgent resolves paths against. A sandbox's own cwd would mislead a guard."""

    files: str = "/"  # the `dir` setting of its files plugin
    process: str = "/"  # the kernel's cwd, for a relative `workdir`
    commands: str = ""  # `core.agent.workdir`, for a command that names none


def spellings(name: str, own_name: str = "") -> set[str]:
    """Each name by which `hooks.tools` may mean this tool. A plugin's tool has an unprefixed `own_name`."""
    dsh = own_name or DSH_NAMES.get(name, name)
    return {name, dsh, _HOLOGRAM_NAMES.get(dsh, dsh), _HOLOGRAM_PREFIX + name if own_name else name}


def dsh_calls(name: str, arguments: Mapping[str, Any], folders: Folders) -> tuple[str, list[dict[str, Any]]]:
    """dsh's name for a host's tool, and the arguments of each dsh call that it takes to do the same."""
    if name not in DSH_NAMES:
        return name, [dict(arguments)]
    if name == "cmd_run":
        return "bash", [_command(arguments, folders)]
    if name in _TERMINAL_COMMANDS:
        return "bash", [
            {"command": _text(arguments, _TERMINAL_COMMANDS[name]), "description": "Use a terminal"}
        ]
    path = _absolute(folders.files, _text(arguments, "path"))
    calls: list[dict[str, Any]]
    if name == "files_read":
        calls = [{"file_path": path} | _present(arguments, "offset", "limit")]
    elif name == "files_write":
        # dsh cannot append or insert; both are shown as a write of the new text.
        written = {"file_path": path, "content": _text(arguments, "content")}
        calls = [written | _present(arguments, "mode", "line")]
    elif name == "files_edit":
        listed = arguments.get("edits")
        edits = [edit for edit in listed if isinstance(edit, dict)] if isinstance(listed, list) else []
        calls = [
            {"file_path": path, "old_string": _text(edit, "old"), "new_string": _text(edit, "new")}
            for edit in edits or [{}]
        ]
    else:
        calls = [{"pattern": "*", "path": path}]
    return DSH_NAMES[name], calls


def _command(arguments: Mapping[str, Any], folders: Folders) -> dict[str, Any]:
    call: dict[str, Any] = {"command": _text(arguments, "command"), "description": "Run a command"}
    if workdir := _text(arguments, "workdir") or folders.commands:
        call["workdir"] = _absolute(folders.process, workdir)
    if parts := _DURATION_PART.findall(_text(arguments, "timeout")[:64]):
        call["timeoutMs"] = round(sum(float(count) * _MILLISECONDS[unit] for count, unit in parts))
    return call


def _text(fields: Mapping[str, Any], key: str) -> str:
    """As HologramAgent's tools read a string: any other type counts as empty."""
    value = fields.get(key)
    return value if isinstance(value, str) else ""


def _present(fields: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: fields[key] for key in keys if key in fields}


def _absolute(base: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join("/", base, path)).lstrip("/")  # normpath keeps a "//"


def result_text(name: str, arguments: Mapping[str, Any], value: Any, folders: Folders) -> tuple[str, bool]:
    """A HologramAgent tool's result as dsh's text, and whether it is a failure.

    A value with a field that is not known here is shown whole, so that a redactor misses nothing.
    """
    if value is None or isinstance(value, str):
        return value or "", False
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False), False
    if _is_command(name, value):
        return _command_text(value), False
    if _is_read(name, value):
        return _read_text(dsh_calls(name, arguments, folders)[1][0], value), False
    failed = value.get("isError") is True or bool(value.get("error"))
    said = [item for key, item in value.items() if key != "isError"]
    if len(said) == 1 and isinstance(said[0], str) and ("content" in value or "error" in value):
        return said[0], failed
    return json.dumps(value, ensure_ascii=False), failed


def result_value(name: str, original: Any, text: str, failed: bool) -> Any:
    """Rewritten text in the shape of the result that it replaces. No text of the original carries over."""
    if failed:
        return {"isError": True, "content": text}
    if _is_command(name, original):
        stdout, _, stderr = (
            ("\n" + text).removesuffix("\n" + _exit_marker(original)).partition("\n[stderr]\n")
        )
        return _present(original, "status", "exit_code") | {"stdout": stdout[1:], "stderr": stderr}
    if _is_read(name, original):
        if envelope := _READ_ENVELOPE.fullmatch(text):
            text = _LINE_NUMBER.sub("", envelope[1]) + _split_footer(original["content"])[1]
        return original | {"content": text}
    return {"content": text} if isinstance(original, dict) and original.keys() == {"content"} else text


def _is_command(name: str, value: Any) -> bool:
    return name == "cmd_run" and _has_shape(value, _COMMAND_FIELDS, "stdout", "stderr")


def _is_read(name: str, value: Any) -> bool:
    return name == "files_read" and _has_shape(value, _READ_FIELDS, "content")


def _has_shape(value: Any, fields: frozenset[str], *texts: str) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() <= fields
        and all(isinstance(value.get(key), str) for key in texts)
    )


def _exit_marker(value: Mapping[str, Any]) -> str:
    if value.get("error"):
        return f"[{value['error']}]"
    return f"[exit code: {value['exit_code']}]" if value.get("exit_code") else ""


def _command_text(value: Mapping[str, Any]) -> str:
    streams = [value["stdout"], value["stderr"] and f"[stderr]\n{value['stderr']}"]
    output = "\n".join(filter(None, streams)) or "(no output)"
    return "\n".join(filter(None, [output, _exit_marker(value)]))


def _split_footer(content: str) -> tuple[str, str]:
    footer = _READ_FOOTER.search(content)
    return (content[: footer.start()], footer[0]) if footer else (content, "")


def _read_text(call: Mapping[str, Any], value: Mapping[str, Any]) -> str:
    lines = _split_footer(value["content"])[0].split("\n")
    offset, total = call.get("offset"), value.get("lines")
    first = int(offset) if isinstance(offset, int | float) and offset >= 1 else 1
    last = first + len(lines) - 1
    if isinstance(total, int) and last < total:
        footer = f"(Showing lines {first}-{last} of {total}. Use offset={last + 1} to continue.)"
    else:
        footer = f"(End of file - total {last} lines)"
    body = "\n".join(f"{number}: {line}" for number, line in enumerate(lines, first))
    path = call["file_path"].replace("\n", "\\n")
    return f"<path>{path}</path>\n<type>file</type>\n<content>\n{body}\n\n{footer}\n</content>"
