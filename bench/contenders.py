"""The same plugin, set up for dshgate and for each peer."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

from bench.figures import MIB, Unmeasurable, expect, since
from bench.hosts import Mcp
from dshgate.sandbox_node.sidecar import NODE
from tests.support.site import REPOSITORY, Site

PROGRAMS = Path(__file__).with_name("programs")
DSH_MODULES = REPOSITORY / "tests/npm/dsh/node_modules"
SRT = REPOSITORY / "bench/npm/node_modules/@anthropic-ai/sandbox-runtime/dist/cli.js"
TEXTS = {"small": "hello", "1 MiB": "0123456789abcde " * (MIB // 16)}
TOOLS_EACH = 10


def need_programs(peer, **packages):
    """Keywords: each program, and the package that has it."""
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        raise Unmeasurable(f"{peer} needs these system packages: {', '.join(missing)}")


def _need(peer, is_there):
    if not is_there:
        raise Unmeasurable(f"{peer} is not installed; `make bench` installs it")


class Stage(Site):
    """A site on which dshgate and the peers can be set up."""

    def another(self, name):
        return Stage(self.root / name)

    def echo_entry(self, **config):
        source = self.package("echo", {"index.js": (PROGRAMS / "echo.js").read_text()})
        return {"source": source, "tools": {"*": "allow"}, "config": config, "limits": {"result": "2MiB"}}

    def fleet(self, count):
        """Policy entries for so many plugins. The first tool of each is echo0, echo1 and so on."""
        return {f"p{n}": self.echo_entry(suffix=str(n), tools=TOOLS_EACH) for n in range(count)}

    def timed(self, argv, input=b"", **extra):
        """One whole process: its time in ms, and its output."""
        options = {"cwd": self.folder, "env": self.environment(**extra), "capture_output": True}
        start = time.perf_counter()
        done = subprocess.run(argv, input=input, **options)
        taken = since(start)
        expect(done.returncode and done.stderr.decode(), 0)
        return taken, done.stdout

    @cached_property
    def cordis(self):
        """The command of plain Cordis."""
        _need("Cordis", DSH_MODULES.is_dir())
        folder = shutil.copytree(PROGRAMS, self.root / "cordis")
        (folder / "package.json").write_text('{"type": "module"}')
        (folder / "node_modules").symlink_to(DSH_MODULES)
        return [NODE, str(folder / "cordis.js")]

    @cached_property
    def dsh(self):
        """The command of real dsh, with its base profile and the plugin added by `dsh plugin add`."""
        _need("dsh", DSH_MODULES.is_dir())
        rows = [{"id": f"bench-{name}", "name": f"bench/{name}.js"} for name in ("echo", "serve")]
        manifest = {"name": "bench", "version": "1.0.0", "type": "module"}
        files = {name: (PROGRAMS / name).read_text() for name in ("echo.js", "serve.js")}
        files["package.json"] = json.dumps(manifest | {"dsh": {"bundle": {"patch": "./patch.yml"}}})
        source = self.package("bench", files | {"patch.yml": json.dumps([{"insert": rows}])})
        dsh = [NODE, str(DSH_MODULES / ".bin/dsh")]
        path = f"{Path(NODE).parent}:{DSH_MODULES / '.bin'}:{os.environ['PATH']}"
        add = ["plugin", "--profile", "bench", "add", f"file:{self.folder / source}"]
        self.timed([*dsh, *add], PATH=path, npm_config_offline="true")
        return [*dsh, "--profile", "bench"]

    @cached_property
    def fastmcp(self):
        """The command of a FastMCP proxy in front of plain Cordis."""
        _need("FastMCP", importlib.util.find_spec("fastmcp"))
        return [sys.executable, str(PROGRAMS / "fastmcp_proxy.py"), *self.cordis]

    def srt(self, *domains):
        """The start of a command that runs under sandbox-runtime."""
        _need("sandbox-runtime", SRT.exists())
        need_programs("sandbox-runtime", bwrap="bubblewrap", socat="socat", rg="ripgrep")
        settings = self.root / "srt.json"
        network = {"allowedDomains": domains, "deniedDomains": []}
        files = {"denyRead": [], "allowWrite": [], "denyWrite": []}
        settings.write_text(json.dumps({"network": network, "filesystem": files}))
        return [NODE, str(SRT), "--settings", str(settings)]

    def first_result(self, argv, text="hello"):
        """The time from a peer's start to its first tool result."""
        with Mcp(self, argv) as peer:
            peer.echo(text)
            return peer.age
