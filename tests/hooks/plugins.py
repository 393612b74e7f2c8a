"""Small hook plugins, and ways to put a host's call to them."""

import asyncio
import json
import time

from dshgate.gateway.runtime.messages import Caller

HOST = Caller("test")

# Remembers what its hooks are shown; its tool `seen` tells.
RECORDER = """
const seen = []
ctx.on('tools/pre-execute', (exec, next) => {
  if (exec.name !== 'seen') seen.push({ name: exec.name, arguments: exec.arguments })
  return next()
})
ctx.on('tools/result', (exec, result) => {
  if (exec.name !== 'seen') seen.push({ result: result.content[0].text })
})
tool('seen', () => seen)
"""


def hooking(site, name, body, may=(), tools=("*",), **keys):
    return site.plugin(name, body, hooks={"tools": list(tools), "may": list(may)}, **keys)


def rewriting(expression):
    """A body that replaces each result with a JavaScript expression over `text`."""
    return f"""ctx.on('tools/post-execute', async (exec, result) => {{
      const text = result.content[0].text
      return {{ kind: 'accept', content: [{{ type: 'text', text: {expression} }}] }}
    }})"""


def deciding(kind, reason="because"):
    return f"ctx.on('tools/pre-execute', () => ({json.dumps({'kind': kind, 'reason': reason})}))"


def verdict(site, tool="bash", arguments=None, result=None):
    extra = [] if result is None else ["--result", result]
    arguments = json.dumps(arguments or {"command": "ls"})
    return json.loads(site.run("hooks", tool, arguments, "--json", *extra, status=0).stdout)


async def through(gateway, name="cmd_run", arguments=None, result="out", caller=HOST):
    review = await gateway.hooks.before(name, arguments or {"command": "ls"}, caller)
    assert review.decision == "allow", review.reason
    return await review.after(result, False)


async def told(gateway, tool, enough=lambda _: True):
    """A tool's JSON answer, once it is `enough`."""
    deadline = time.monotonic() + 30
    while not enough(answer := json.loads((await gateway.call(tool, {}, HOST)).text)):
        assert time.monotonic() < deadline, answer
        await asyncio.sleep(0.02)
    return answer
