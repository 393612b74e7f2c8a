"""A model that writes plugins, and the deployer who answers it, over any way of calling a tool."""

import asyncio
import json

from dshgate.gateway.runtime.messages import Caller

BROKEN = "return { apply(ctx) {\n  throw new Error('no luck')\n} }"


def source(expression, name="calc", setup=""):
    """A plugin with one tool, which answers `expression` of its argument `n`."""
    return f"""return {{ inject: ['tools'], apply(ctx) {{
  const fs = process.getBuiltinModule('node:fs'); {setup}
  harness.registerTool(ctx, harness.defineTool({{
    name: {json.dumps(name)}, description: 'Calculate.', parameters: {{ n: {{ type: 'number' }} }},
    output: {{ schema: {{ type: 'string' }}, render: (_, text) => [{{ type: 'text', text }}] }},
    execute: async ({{ n }}) => String({expression}) }}))
}} }}"""


def definition(code, plugin=None):
    target = {"kind": "existing", "pluginId": plugin} if plugin else {"kind": "new", "idPrefix": "demo"}
    return {"plugin": target, "name": "Demo", "purpose": "Does sums.", "code": {"host": code}}


class Model:
    """`call(tool, arguments)` gives whether it succeeded, and its text. A package is its two ids."""

    def __init__(self, site, call):
        self.site, self.call = site, call

    @classmethod
    def of(cls, site, gateway):
        async def call(tool, arguments):
            result = await gateway.call(tool, arguments, Caller("test"))
            return result.ok, result.text

        return cls(site, call)

    async def value(self, tool, **arguments):
        ok, text = await self.call(tool, arguments)
        assert ok, text
        return json.loads(text)

    async def error(self, tool, **arguments):
        ok, text = await self.call(tool, arguments)
        assert not ok, text
        return text

    async def define(self, code, beside=None):
        defined = await self.value("cordis_define", **definition(code, beside and beside["pluginId"]))
        return {key: defined[key] for key in ("pluginId", "packageId")}

    async def deployer(self, command, package, *options, status=0):
        done = await asyncio.to_thread(self.site.run, command, package["packageId"], *options, status=status)
        return done.stdout + done.stderr

    async def approved(self, code, *options, beside=None):
        package = await self.define(code, beside)
        await self.deployer("approve", package, *options)
        return package

    async def running(self, code, *options):
        package = await self.approved(code, *options)
        assert await self.run(package) == "running"
        return package

    async def run(self, package, mode="run"):
        return (await self.value("cordis_run", **package, mode=mode))["status"]

    async def summary(self, package):
        return await self.value("cordis_inspect_self", pluginId=package["pluginId"])

    async def calc(self, n=10):
        """None if the tool is not there."""
        ok, text = await self.call("calc", {"n": n})
        return text if ok else None
