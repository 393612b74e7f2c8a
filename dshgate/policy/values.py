"""The types of a policy's values: what each accepts, and what it says when it refuses."""

import ipaddress
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BeforeValidator, GetPydanticSchema, TypeAdapter, ValidationInfo
from pydantic_core import core_schema

from dshgate.policy.document import as_json
from dshgate.policy.hosts import Endpoint, HostGrant
from dshgate.policy.quantities import MIB, Rate, parse_rate, parse_size, parse_time

CREDENTIALS = "$CREDENTIALS_DIRECTORY/"
_PLUGIN_NAME = re.compile(r"\w[\w.-]{0,63}")
_T = TypeVar("_T")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to append to a message; empty when nothing is near."""
    import difflib  # only a mistake needs it

    spellings = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower()[:100], spellings, 1)
    return f"; did you mean `{spellings[near[0]]}`?" if near else ""


def plugin_name(name: str) -> str:
    """A plugin's name is also a folder's and a file's, so it is one plain path component."""
    if not _PLUGIN_NAME.fullmatch(name) or len(name.encode()) > 200:
        raise ValueError(
            "a plugin's name is up to 64 letters, digits, `_`, `-` and `.`, not `-` or `.` first"
        )
    return name


def prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{0,40}", text):
        raise ValueError(f"{text!r} is not a prefix: up to 40 of A-Z, a-z, 0-9, _ and -")
    return text


def _text(value: object) -> str:
    if value is None:
        raise ValueError("this is empty (in YAML a bare ~ or null is nothing)")
    if isinstance(value, dict | list | tuple):
        raise ValueError(f"expected one value, not a {'mapping' if isinstance(value, dict) else 'list'}")
    if "\0" in (text := str(value)):
        raise ValueError("text cannot hold a NUL character")
    return text


def _checked(validate: Callable[[Any, ValidationInfo], object], *json_types: str) -> GetPydanticSchema:
    return GetPydanticSchema(
        lambda *_: core_schema.with_info_plain_validator_function(validate),
        lambda *_: {"type": list(json_types)},
    )


def _parsed(parse: Callable[[str], object], *json_types: str) -> GetPydanticSchema:
    """A value that is read from its text, whichever type YAML would give it."""
    return _checked(lambda value, _: parse(_text(value)), "string", *json_types)


def _matching(pattern: str, wanted: str) -> GetPydanticSchema:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {wanted}")
        return text

    return _parsed(parse)


def _path(value: object, info: ValidationInfo) -> Path:
    text = _text(value)
    folder, home = info.context or ("/", "/")
    if not text.strip():
        raise ValueError("a path cannot be empty")
    if text == "~" or text.startswith("~/"):
        text = f"{home}/{text[1:]}"
    elif text[0] in "~$":
        raise ValueError(f"{text!r} is not expanded: a path starts with /, ~/ or the policy's folder")
    return Path("/" + os.path.normpath(os.path.join(folder, text)).lstrip("/"))


def _secret_file(value: object, info: ValidationInfo) -> Path | str:
    text = _text(value).replace("${CREDENTIALS_DIRECTORY}/", CREDENTIALS)
    if text.startswith(CREDENTIALS):
        return CREDENTIALS + _relative(text.removeprefix(CREDENTIALS))
    return _path(text, info)


def _relative(text: str) -> str:
    path = PurePosixPath(text.removeprefix("~/"))
    if path.is_absolute() or not path.parts or ".." in path.parts:
        raise ValueError(f"{text!r} must be a relative path without `..`")
    return str(path)


def _program(value: object, info: ValidationInfo) -> str:
    text = _text(value)
    if "/" in text:
        return str(_path(text, info))
    if not re.fullmatch(r"[^\s*?,]+", text):
        raise ValueError(f"{text!r} is not a program's name or path; list each, without arguments or globs")
    return text


def _memory(text: str) -> int:
    if (size := parse_size(text)) < MIB:
        raise ValueError(f"{text!r} is only {size} bytes; give a unit, like 512MiB")
    return size


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,6}", text):
        raise ValueError(f"{text!r} is not a whole number from 1 to 9999999")
    return int(text)


def _version(text: str) -> int:
    if text not in ("1", "1.0"):
        raise ValueError(f"this dshgate reads version 1 of the format, not {text!r}")
    return 1


def sha256(text: str) -> str:
    digest = text.lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("a sha256 is 64 hexadecimal digits")
    return digest


def _url(text: str) -> str:
    # The URL may hold a password, so no message repeats it.
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text
    except ValueError:
        pass
    raise ValueError("expected an http:// or https:// URL, with a host")


def _json_object(value: object, _: ValidationInfo) -> Any:
    if not isinstance(value, dict | None):
        raise ValueError("expected a mapping, like {key: value}")
    return as_json(value or {})


def _argument_schema(value: object, _: ValidationInfo) -> Any:
    from dshgate.policy.schemas import check_keywords, strict_validator  # few policies need it

    check_keywords(schema := as_json(value), did_you_mean)
    strict_validator(schema)
    return schema


def _condition(value: object, _: ValidationInfo) -> object:
    if isinstance(value, dict) and value.keys() == {"__jsExpr"}:
        return {"__jsExpr": _text(value["__jsExpr"])}
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("expected true, false or a !!js expression") from None


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Many = Annotated[tuple[_T, ...], BeforeValidator(_listed)]
Text = Annotated[str, _parsed(str)]
EnvValue = Annotated[str, _checked(lambda v, _: "" if v is None else _text(v), "string", "number", "boolean")]
PluginName = Annotated[str, _parsed(plugin_name)]
VariableName = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name")]
HeaderName = Annotated[str, _matching(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", "a header's name")]
Prefix = Annotated[str, _parsed(prefix)]
ToolPattern = Annotated[str, _matching(r"[^\s,]{1,200}", "one tool's name or a pattern like files_*")]
Sha256 = Annotated[str, _parsed(sha256)]
Url = Annotated[str, _parsed(_url)]
ProxyUrl = Annotated[str, _parsed(lambda text: text if text == "none" else _url(text))]
Condition = Annotated[bool | dict[str, str], _checked(_condition, "boolean", "object")]
Version = Annotated[int, _parsed(_version, "integer")]
Count = Annotated[int, _parsed(_count, "integer")]
Size = Annotated[int, _parsed(parse_size, "integer")]
Memory = Annotated[int, _parsed(_memory, "integer")]
Seconds = Annotated[float, _parsed(parse_time, "number")]
SecondsOrNever = Annotated[
    float | None, _parsed(lambda text: None if text.lower() == "never" else parse_time(text), "number")
]
CallRate = Annotated[Rate, _parsed(parse_rate)]
HostPath = Annotated[Path, _checked(_path, "string")]
PathInHome = Annotated[str, _parsed(_relative)]
SecretFile = Annotated[Path | str, _checked(_secret_file, "string")]
Program = Annotated[str, _checked(_program, "string")]
Host = Annotated[HostGrant, _parsed(HostGrant.parse)]
Port = Annotated[Endpoint, _parsed(Endpoint.parse)]
AddressRange = Annotated[ipaddress.IPv4Network | ipaddress.IPv6Network, _parsed(ipaddress.ip_network)]
JsonObject = Annotated[dict[str, Any], _checked(_json_object, "object", "null")]
ArgumentSchema = Annotated[Any, _checked(_argument_schema, "object", "boolean")]
