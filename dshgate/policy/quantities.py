"""Sizes, times and rates, read as people type them and written back the same way."""

import re
from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_MAX_SIZE = 1 << 60
_MAX_SECONDS = 366 * 86400

_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SIZE = re.compile(rf"{_NUMBER}\s*([a-z]*)")
_TIME_PART = rf"{_NUMBER}\s*([a-z]+)\s*"
_RATE = re.compile(r"(\d{1,9})\s*(?:calls?\s*)?(?:/|per\s)\s*(.+)")

# MB is a million bytes; MiB, and a bare M as Docker and systemd read it, is 2**20.
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "i", "ib", "b")
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}


@dataclass(frozen=True, slots=True)
class Rate:
    """At most `count` calls in any span of `seconds`."""

    count: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.count}/{re.sub(r'^1(?=[a-z])', '', format_time(self.seconds))}"


def parse_size(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match or match[2] not in _BYTES:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB or 2 GB")
    size = int(float(match[1]) * _BYTES[match[2]])
    if not 0 < size <= _MAX_SIZE:
        raise ValueError(f"{value!r} is out of range: a size is between 1 byte and 1 EiB")
    return size


def parse_time(value: object) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    parts = re.findall(_TIME_PART, text) if re.fullmatch(f"(?:{_TIME_PART})+", text) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{value!r} is not a time; write it like 30s, 5min or 1h 30min")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError(f"{value!r} is out of range: a time is above zero and at most a year")
    return seconds


def parse_rate(value: object) -> Rate:
    if isinstance(value, Rate):
        return value
    match = _RATE.fullmatch(str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a rate; write it like 30/min or 5/10s")
    if int(match[1]) == 0:
        raise ValueError("a rate of 0 admits no call; write `deny` instead")
    return Rate(int(match[1]), parse_time("1" + match[2] if match[2] in _SECONDS else match[2]))


def format_size(size: float) -> str:
    for unit, factor in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= factor:
            return f"{round(size / factor, 1):g}{unit}"
    return f"{size:g}B"


def format_time(seconds: float) -> str:
    for unit, factor in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds % factor == 0 and seconds:
            return f"{seconds / factor:g}{unit}"
    return f"{seconds:g}s"
