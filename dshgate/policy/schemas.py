"""JSON Schemas, compiled so that none reads a file or the network and none can stall the gateway."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jsonschema_rs
from jsonschema_rs import Validator

_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_SUBSCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "contains"),
    *("additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
}
_KEYWORDS = {
    *_NAMED_SUBSCHEMAS,
    *_SUBSCHEMAS,
    *("type", "enum", "const", "format", "pattern", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "uniqueItems"),
    *("minContains", "maxContains", "required", "dependentRequired", "minProperties", "maxProperties"),
    *("$ref", "$comment", "title", "description", "examples"),
}
# With these, a few lines of schema can take exponential time.
_COSTLY = {"$ref", "$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"}
_MAX_PATTERNS = 100


def _refuse_retrieval(uri: str) -> NoReturn:
    raise ValueError("a schema cannot refer to anything outside itself")


def _compile(schema: Any, **options: Any) -> Validator:
    return jsonschema_rs.validator_for(
        schema,
        retriever=_refuse_retrieval,
        mask="the value",  # a message may be logged, and an argument may be a secret
        pattern_options=jsonschema_rs.RegexOptions(),  # linear time
        **options,
    )


def _first_line(error: Exception) -> str:
    where = ".".join(map(str, getattr(error, "instance_path", ())))
    return (f"at {where}, " * bool(where) + str(error).partition("\n")[0])[:300]


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword in _SUBSCHEMAS:
                yield from _subschemas(value)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Every key and value at any depth, whichever draft's keywords they stand under."""
    if isinstance(value, dict):
        yield from value.items()
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _members(item)


def check_keywords(schema: Any, suggest: Callable[[str, Iterable[str]], str]) -> None:
    """JSON Schema ignores a misspelt keyword, which in a policy would allow what it meant to forbid."""
    for part in _subschemas(schema):
        for keyword in part.keys() - _KEYWORDS:
            raise ValueError(f"`{keyword}` is not a JSON Schema keyword{suggest(keyword, _KEYWORDS)}")


def strict_validator(schema: Any) -> Validator:
    """For the deployer's schemas, which are enforced in full or refused. Raises ValueError."""
    if not isinstance(schema, dict | bool):
        raise ValueError("expected a JSON Schema, like {maxLength: 2000}")
    try:
        return _compile(schema, validate_formats=True, ignore_unknown_formats=False)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        hint = "; patterns cannot look around or refer back, so use `not`" if "regex" in str(error) else ""
        raise ValueError(f"not a usable JSON Schema: {_first_line(error)}{hint}") from None


def tool_validator(schema: dict[str, Any]) -> Validator:
    """For a plugin's schemas. One that could be slow is checked in outline: it only protects the plugin."""
    members = list(_members(schema))
    if any(key == "$ref" and isinstance(value, str) and not value.startswith("#") for key, value in members):
        raise ValueError("its schema refers to something outside itself")
    keys = [key for key, _ in members]
    schema = {key: value for key, value in schema.items() if key != "$id"}
    try:
        if _COSTLY.isdisjoint(keys) and keys.count("pattern") <= _MAX_PATTERNS:
            try:
                return _compile(schema, validate_formats=False)
            except ValueError as error:
                if "regex" not in str(error):  # else a pattern that only a backtracking engine can run
                    raise
        return _compile(_outline(schema), validate_formats=False)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"its schema is not valid: {_first_line(error)}") from None


def _outline(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = {key: schema[key] for key in ("type", "required", "enum", "properties") if key in schema}
    if isinstance(kept.get("properties"), dict):
        kept["properties"] = {name: _outline(part) for name, part in kept["properties"].items()}
    return kept


def first_problem(validator: Validator, value: Any, *path: str) -> str | None:
    try:
        if not validator.is_valid(value):
            validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        where = ".".join(map(str, (*path, *error.instance_path)))[:200]
        return f"{where}: {error.message[:500]}" if where else error.message[:500]
    except ValueError as error:
        return f"the arguments cannot be checked: {_first_line(error)}"
    return None
