"""Light hosts. Each reads and writes on the caller's thread, so that its own cost stays out of the figures."""

import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import orjson
import psutil

from bench.figures import MIB, Unmeasurable, expect, milliseconds
from tests.hologram.kernel import Kernel
from tests.hologram.kernel.agent import RESULT_ROOM
from tests.hologram.kernel.lifecycle import VERSION
from tests.hologram.kernel.region import FIELDS, KERNEL, PLUGIN, RING_SIZE

DSHGATE = str(Path(sys.executable).with_name("dshgate"))
_ARENA_BYTES = 32 * MIB  # room for 200 calls at once


class Host:
    """A child that speaks JSON, a line to a message. Use it with `with`."""

    def __init__(self, site, argv, **options):
        self.born, self._ids, self._log = time.perf_counter(), itertools.count(1), site.root / "stderr.log"
        options = {"cwd": site.folder, "env": site.environment()} | options
        with self._log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.child = subprocess.Popen(argv, bufsize=65536, process_group=0, **pipes, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = self._family()
        self.child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(5)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.child.communicate()

    @property
    def age(self):
        return 1000 * (time.perf_counter() - self.born)

    def _family(self):
        process = psutil.Process(self.child.pid)
        return [process, *process.children(recursive=True)]

    def memory(self, descendants=True):
        """PSS, in MiB."""
        family = self._family()
        return sum(each.memory_full_info().pss for each in family[: None if descendants else 1]) / MIB

    def send(self, *messages):
        self.child.stdin.writelines(orjson.dumps(each, option=orjson.OPT_APPEND_NEWLINE) for each in messages)
        self.child.stdin.flush()

    def ask_all(self, method, all_params):
        """Sends the requests at once; returns their results, in order."""
        waiting = {next(self._ids): params for params in all_params}
        self.send(*({"jsonrpc": "2.0", "id": n, "method": method, "params": p} for n, p in waiting.items()))
        results = {}
        while len(results) < len(waiting):
            if not (line := self.child.stdout.readline()):
                raise Unmeasurable(f"{self.child.args[0]} ended:\n{self._log.read_text()[-2000:]}")
            message = orjson.loads(line)
            if "method" in message:
                self.serve(message)
            else:
                expect(message.get("error"), None)
                results[message["id"]] = message.get("result")
        return [results[number] for number in waiting]

    def ask(self, method, **params):
        return self.ask_all(method, [params])[0]

    def serve(self, request):
        """A notification, unless a host knows better."""

    def echo(self, text, tool="echo", at_once=1):
        """The time that the calls take; each must give its text back."""
        raise NotImplementedError


class Mcp(Host):
    """Drives dshgate's server and every peer alike."""

    def __init__(self, site, argv=(DSHGATE, "serve"), **options):
        super().__init__(site, argv, **options)
        client = {"name": "bench", "version": "1"}
        self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.send({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def tools(self):
        page = self.ask("tools/list")
        names = [tool["name"] for tool in page["tools"]]
        while cursor := page.get("nextCursor"):
            page = self.ask("tools/list", cursor=cursor)
            names += [tool["name"] for tool in page["tools"]]
        return names

    def echo(self, text, tool="echo", at_once=1):
        def call():
            for result in self.ask_all("tools/call", [{"name": tool, "arguments": {"text": text}}] * at_once):
                expect(result["content"][0]["text"], text)

        return milliseconds(call)


class Hologram(Host):
    """The tests' kernel supplies the shared memory and the answers, but none of its threads."""

    def __init__(self, site):
        hmap = site.folder / "dshplgadapter_bundle.hmap"
        if not hmap.exists():
            site.run("bundle", status=0)
        self._kernel = kernel = Kernel(site.root / f"hologram-{time.monotonic_ns()}", arena_size=_ARENA_BYTES)
        kernel.install(hmap)

        def share():
            os.dup2(kernel.region.fd, 3)
            os.dup2(kernel.eventfd, 4)

        program = kernel.folder / "plugin.bin"
        super().__init__(site, [program], cwd=kernel.folder, preexec_fn=share, close_fds=False)
        sizes = {"shm_size": kernel.region.size, "evt_ring_size": RING_SIZE, "field_count": len(FIELDS)}
        self.ask(
            "handshake", core_version=VERSION, arena_version=3, plugin_name=kernel.manifest["name"], **sizes
        )
        self.ask("plugin.init", name=kernel.manifest["name"])
        self.ask("plugin.start")

    def __exit__(self, *_):
        super().__exit__()
        self._kernel.region.close()
        os.close(self._kernel.eventfd)

    def serve(self, request):
        result = self._kernel.serve(request["method"], request.get("params") or {})
        if request.get("id"):
            self.send({"id": request["id"], "result": result})

    def tools(self):
        return [name.removeprefix("dsh_") for name in self._kernel.tools]

    def echo(self, text, tool="echo", at_once=1):
        arena, memory = self._kernel.arena, self._kernel.region.bytes
        frames = [arena.allocate(len(text) + 64 + RESULT_ROOM, KERNEL) for _ in range(at_once)]

        def request(frame):
            data = orjson.dumps({"text": text})
            memory[frame.at : frame.at + len(data)] = data
            return {"name": f"dsh_{tool}", "frame": arena.reference(frame), "args_len": len(data)}

        def call():
            for result in self.ask_all("tool.invoke", map(request, frames)):
                block, data = arena.resolve(result["result_ref"])
                expect(orjson.loads(data), text)
                if block.owner == PLUGIN:
                    frames.append(block)

        taken = milliseconds(call)
        for frame in frames:
            arena.free(frame)
        return taken


HOSTS = {"MCP": Mcp, "HA": Hologram}
