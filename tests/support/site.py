"""A deployer's world for one test: a policy, a workspace, a home, a state folder, and the real command."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from dshgate.gateway.state import State

REPOSITORY = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "dshgate"]

PLUGIN = """
import fs from 'node:fs'
import {{ createRequire }} from 'node:module'
const require = createRequire(import.meta.url)
const sleep = ms => new Promise(done => setTimeout(done, ms))
export const inject = {inject}
export const apply = async (ctx, config) => {{
  const tool = (name, execute, parameters = {{ type: 'object' }}) => ctx.tools.register({{
    name, description: `The ${{name}} tool.`, parameters,
    output: {{ schema: {{}}, render: (_, value) =>
      [{{ type: 'text', text: typeof value === 'string' ? value : JSON.stringify(value) }}] }},
    execute: async (args, exec) => (await execute(args, exec)) ?? null,
  }})
{body}
}}
"""


def eventually(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Site:
    def __init__(self, root):
        self.root = root
        self.folder = root / "site"
        self.workspace = self.folder / "workspace"
        self.home = root / "home"
        self.state = State(root / "state")
        self.policy = self.folder / "dshgate.yaml"
        self.lock = self.folder / "dshgate.lock"
        self.workspace.mkdir(parents=True)
        self.home.mkdir()

    def package(self, name, files):
        """Write a package folder from {path: text}; returns its `source`."""
        manifest = {"name": name, "version": "1.0.0", "type": "module", "main": "index.js"}
        for path, text in ({"package.json": json.dumps(manifest)} | files).items():
            file = self.folder / "plugins" / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return f"./plugins/{name}"

    def plugin(self, name, body, inject=("tools",), **keys):
        """A policy entry for a plugin whose `apply` is `body`, with ctx, tool(), fs, require and sleep."""
        code = PLUGIN.format(inject=json.dumps(list(inject)), body=body)
        return {"source": self.package(name, {"index.js": code}), "tools": {"*": "allow"}} | keys

    def write_policy(self, plugins, **keys):
        document = {"version": 1, "workspace": "./workspace", "plugins": plugins} | keys
        draft = self.policy.with_suffix(".draft")
        draft.write_text(yaml.safe_dump(json.loads(json.dumps(document, default=str)), sort_keys=False))
        draft.replace(self.policy)

    def deploy(self, plugins, **keys):
        self.write_policy(plugins, **keys)
        self.run("pin", status=0)

    def environment(self, **extra):
        own = {"HOME": str(self.home), "DSHGATE_HOME": str(self.state.root), "PYTHONPATH": str(REPOSITORY)}
        return {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"} | own | extra

    def run(self, *args, status=None, input="", env=None):
        done = subprocess.run(
            [*COMMAND, *map(str, args)],
            cwd=self.folder,
            env=self.environment(**env or {}),
            input=input,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def call(self, tool, arguments=None, **options):
        """`dshgate call --json`, with the exit status added as "status"."""
        done = self.run(
            "call", tool, "-", "--json", input=json.dumps(arguments or {}, default=str), **options
        )
        return json.loads(done.stdout) | {"status": done.returncode}

    def gateway(self):
        """A gateway in this process, for `async with`."""
        from dshgate.gateway.runtime.gateway import Gateway

        return Gateway(self.policy, self.state)
