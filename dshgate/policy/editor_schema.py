"""The policy's JSON Schema for editors: the models, with the short and emptied forms that they accept."""

from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from dshgate.policy.models import Action, Package, Policy, ToolRule

_SHORT_FORMS: dict[type, JsonSchemaValue] = {
    ToolRule: {"enum": list(get_args(Action))},
    Package: {"type": "string"},
}


class _Generator(GenerateJsonSchema):
    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        listed = super().tuple_schema(schema)
        return {"anyOf": [listed["items"], listed]}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [self.generate_inner(schema["schema"]), {"type": "null"}]}

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        full, short = super().model_schema(schema), _SHORT_FORMS.get(schema["cls"])
        return {"anyOf": [short, full, {"type": "null"}]} if short else full

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def editor_schema() -> JsonSchemaValue:
    schema = Policy.model_json_schema(schema_generator=_Generator)
    return {"$schema": _Generator.schema_dialect} | schema | {"title": "dshgate policy"}
