"""The same curl fetches from the same server, by name: from a plugin, under sandbox-runtime, and unconfined.

curl times itself, so no sandbox's start is counted.
"""

import os
import shlex
import subprocess
from contextlib import contextmanager
from functools import partial
from statistics import median

from bench.contenders import need_programs
from bench.figures import MIB, Comparison, expect, in_turns
from bench.hosts import Mcp
from dshgate.sandbox_node.sidecar import NODE
from tests.egress.namespace import own_addresses, own_files

NAME, ADDRESS, PORT = "bench.test", "44.0.0.1", 8080  # the address exists only in the row's own namespace
MEBIBYTES, CONNECTIONS = 256, 200

SERVER = f"""
const block = Buffer.alloc(2 ** 20, 'x')
const serve = socket => socket.on('error', () => {{}}).once('data', async head => {{
  const blocks = head.includes('/large') ? Array({MEBIBYTES}).fill(block) : []
  const size = blocks.length * block.length
  socket.write(`HTTP/1.1 200 OK\\r\\nConnection: close\\r\\nContent-Length: ${{size}}\\r\\n\\r\\n`)
  for (const next of blocks) await new Promise(done => socket.write(next, done))
  // The client hangs up: if the server does, sandbox-runtime sometimes drops the last bytes.
}})
const server = require('net').createServer({{ noDelay: true }}, serve)
server.listen({PORT}, '{ADDRESS}', () => console.log('ready'))
"""
PLUGIN = "tool('curl', ({ args }) => String(require('child_process').execFileSync('curl', args)))"


@contextmanager
def _server():
    with subprocess.Popen([NODE, "-e", SERVER], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def _seconds(curl, path, size):
    """The median transfer, having made sure that each was whole and on a connection of its own."""
    report = "%{http_code} %{size_download} %{num_connects} %{time_total}\n"
    output = curl("-sS", "-o", os.devnull, "-w", report, f"http://{NAME}:{PORT}{path}")
    transfers = [line.rpartition(" ") for line in output.splitlines()]
    expect({outcome for outcome, _, _ in transfers}, {f"200 {size} 1"})
    return median(float(seconds) for _, _, seconds in transfers)


def _speed(curl):
    return MEBIBYTES / _seconds(curl, "/large", MEBIBYTES * MIB)


def _connection(curl):
    return 1000 * _seconds(curl, f"/empty?[1-{CONNECTIONS}]", 0)


def _curls(stage, host):
    # It lets a name lead to an address of this machine only if that address is listed too.
    command = stage.srt(NAME, f"{ADDRESS}:{PORT}")

    def srt(*args):
        return stage.timed([*command, "-c", shlex.join(["curl", *args])])[1].decode()

    return {
        "dshgate": lambda *args: host.call("curl", {"args": args}),
        "no sandbox": lambda *args: stage.timed(["curl", *args])[1].decode(),
        "tunnel": partial(srt, "--proxytunnel"),
        "proxy": partial(srt, "--proxy-header", "Connection: close"),
    }


def egress(stage):
    """Throughput, and the cost of a new connection."""
    need_programs("this row", curl="curl")
    stage.deploy({"curl": stage.plugin("curl", PLUGIN, network=[f"{NAME}:{PORT}"], exec=["curl"])})
    hosts = {"/etc/hosts": f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n"}
    with own_addresses(ADDRESS), own_files(stage.root, hosts), _server(), Mcp(stage) as host:
        curls = _curls(stage, host)
        for case, measure, unit, better, wanted in (
            ("Egress, throughput", _speed, "MiB/s", max, 4),
            ("Egress, new connection", _connection, "ms", min, 2),
        ):
            found = in_turns({name: partial(measure, curl) for name, curl in curls.items()}, 5, warm_up=0)
            srt = better(found["tunnel"], found["proxy"], key=median)
            yield Comparison(case, found["dshgate"], "srt's proxy", srt, wanted, unit=unit)
            yield Comparison(case, found["dshgate"], "no sandbox", found["no sandbox"], unit=unit)
