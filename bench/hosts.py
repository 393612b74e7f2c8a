"""Light hosts. Each reads and writes on the caller's thread, so that its own cost stays out of the figures."""

import itertools
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import orjson
import psutil

from bench.figures import MIB, Unmeasurable, expect, since
from tests.hologram.kernel import Kernel, Refusal
from tests.hologram.kernel.agent import RESULT_ROOM
from tests.hologram.kernel.lifecycle import VERSION
from tests.hologram.kernel.region import FIELDS, KERNEL, RING_SIZE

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
        return since(self.born)

    def _family(self):
        process = psutil.Process(self.child.pid)
        return [process, *process.children(recursive=True)]

    def memory(self, depth=None):
        """PSS in MiB, with that of its descendants down to this depth."""
        process = psutil.Process(self.child.pid)
        family = self._family() if depth is None else [process, *(process.children() if depth else ())]
        return sum(each.memory_full_info().pss for each in family) / MIB

    def peak_memory(self):
        """Its own highest RSS so far, in MiB."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.child.pid}/status").read_text())[1]) / 1024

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

    def call_all(self, tool, arguments, at_once):
        """Makes so many calls at once; returns their time in ms, and their texts."""
        raise NotImplementedError

    def call(self, tool, arguments):
        return self.call_all(tool, arguments, 1)[1][0]

    def echo(self, text, tool="echo", at_once=1):
        """The time that the calls take; each must give its text back."""
        taken, texts = self.call_all(tool, {"text": text}, at_once)
        expect(texts, [text] * at_once)
        return taken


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

    def call_all(self, tool, arguments, at_once):
        start = time.perf_counter()
        results = self.ask_all("tools/call", [{"name": tool, "arguments": arguments}] * at_once)
        return since(start), [result["content"][0]["text"] for result in results]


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
        try:
            reply = {"result": self.answer(request["method"], request.get("params") or {})}
        except Refusal as refusal:
            reply = {"error": str(refusal)}
        if request.get("id"):
            self.send({"id": request["id"]} | reply)

    def answer(self, method, params):
        return self._kernel.serve(method, params)

    def tools(self):
        return [name.removeprefix("dsh_") for name in self._kernel.tools]

    def call_all(self, tool, arguments, at_once):
        """The stand-in's allocator is far slower than HA's, so frames are made and freed off the clock."""
        arena, memory = self._kernel.arena, self._kernel.region.bytes
        size = len(orjson.dumps(arguments))
        frames = [arena.allocate(size + RESULT_ROOM, KERNEL) for _ in range(at_once)]

        def request(frame):
            memory[frame.at : frame.at + size] = orjson.dumps(arguments)
            return {"name": f"dsh_{tool}", "frame": arena.reference(frame), "args_len": size}

        start = time.perf_counter()
        results = self.ask_all("tool.invoke", map(request, frames))
        texts = [orjson.loads(arena.resolve(result["result_ref"])[1]) for result in results]
        taken = since(start)
        for block in list(arena.blocks.values()):
            arena.free(block)
        return taken, texts


class HologramWithoutVault(Hologram):
    """An older kernel, whose vault cannot be asked. A call then takes one round trip less."""

    def answer(self, method, params):
        if method.startswith("secrets."):
            raise Refusal("unknown method")
        return super().answer(method, params)


HOSTS = {"MCP": Mcp, "HA": Hologram}
