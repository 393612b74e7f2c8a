import json

import pytest

NEEDS_TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}

PARAMETERS = {
    "bare_map": "parameters: { text: { type: 'string', required: true } }",
    "flags_in_schema": """parameters: { type: 'object',
        properties: { text: { type: 'string', required: true } } }""",
    "untyped_schema": "parameters: { properties: { text: { type: 'string' } }, required: ['text'] }",
    "list": "parameters: [{ name: 'text', type: 'string', required: true }]",
    "mcp": f"inputSchema: {json.dumps(NEEDS_TEXT)}",
    "schemastery": "parameters: Schema.object({ text: Schema.string().required() })",
    "zod": "parameters: z.object({ text: z.string() })",
}


@pytest.mark.parametrize("define", ["", "defineTool"])
def test_parameter_shapes_become_json_schema_and_arguments_arrive(car, define):
    registrations = "\n".join(
        f"ctx.tools.register({define}({{ name: '{name}', {shape}, execute: args => args.text,"
        " output: { schema: { type: 'string' }, render: (_, text) => text } }))"
        for name, shape in PARAMETERS.items()
    )
    manifest = car.load_module(f"""
        import {{ defineTool }} from '@deepseek-ai/dsh-tools'
        import Schema from '@deepseek-ai/schemastery'
        import {{ z }} from 'zod'
        export const apply = ctx => {{ {registrations} }}""")
    assert [tool["name"] for tool in manifest["tools"]] == list(PARAMETERS)
    for tool in manifest["tools"]:
        tool["parameters"].pop("$schema", None)
        assert tool["parameters"] == NEEDS_TEXT, tool["name"]
        assert car.text(tool["name"], text="kept") == "kept"


def test_fields_named_like_keywords_stay_fields(car):
    fields = {"type": {"type": "string"}, "properties": {"type": "array"}, "required": {"type": "boolean"}}
    manifest = car.load_body(
        f"tool('odd', () => 1, {json.dumps(fields)}); tool('any', () => 1, {{ x: 'json' }})"
    )
    assert [tool["parameters"]["properties"] for tool in manifest["tools"]] == [fields, {"x": {}}]


def test_older_results_and_odd_blocks_become_text(car):
    car.load_body("""
        const rendering = (name, content) =>
          ctx.tools.register({ name, execute: () => 1,
            output: { schema: { $ref: '#' }, render: () => content } })
        rendering('string', 'plain')
        rendering('block', { type: 'text', text: 'plain' })
        rendering('markdown', [{ type: 'markdown', content: 'plain' }, null])
        rendering('json', [{ type: 'json', json: [] }, { type: 'text', text: 7 }])
        ctx.tools.register({ name: 'mcp', handler: () => ({ content: [{ type: 'text', text: 'plain' }] }) })
        const { defineTool } = require('@deepseek-ai/dsh-tools')
        const output = { schema: { type: 'string' }, render: (_, text) => text }
        ctx.tools.register(defineTool({ name: 'defined', parameters: {}, output, run: () => 'plain' }))
        ctx.tools.register({ name: 'silent', execute() {} })
        ctx.tools.register('named', { execute: () => ({ at: new Date(0), gone: undefined }) })""")
    assert {car.text(name) for name in ("string", "block", "markdown", "mcp", "defined")} == {"plain"}
    assert car.text("silent") == ""
    assert car.text("json") == "[]\n7"
    assert json.loads(car.text("named")) == {"at": "1970-01-01T00:00:00.000Z"}
