"""JSON from a host or a model, read so that no other parser could see something else in it."""

import json
from typing import Any

import orjson


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError("an object has a duplicate key")
    return mapping


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _finite(literal: str) -> float:
    number = float(literal)
    if number in (float("inf"), float("-inf")):
        raise ValueError(f"the number {literal[:40]} is too large")
    return number


_STRICT = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_refuse_constant, parse_float=_finite)


def parse_strictly(data: bytes) -> Any:
    """Raises ValueError for bad JSON, duplicate keys, NaN and runaway nesting."""
    try:
        return _STRICT.decode(data.decode())
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def canonical(value: object) -> bytes:
    """One spelling for each value, to take digests of."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
