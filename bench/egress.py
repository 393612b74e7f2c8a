"""Egress beside Anthropic's sandbox-runtime and no sandbox: throughput, and the cost of a new connection.

    (cd bench/npm && npm ci --ignore-scripts) && python -m bench.egress

The same curl fetches from the same server, by name, in a network namespace of the benchmark's own. The
contenders take turns, and curl times itself, so no sandbox's start is counted. sandbox-runtime is tried
as a tunnel and as a plain HTTP proxy, and gets its better figure.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from dshgate.sandbox_node.sidecar import NODE
from tests.egress.namespace import own_addresses, own_files
from tests.support.isolation import enter_private_network
from tests.support.site import REPOSITORY, Site

SRT = REPOSITORY / "bench/npm/node_modules/@anthropic-ai/sandbox-runtime/dist/cli.js"
NAME, ADDRESS, PORT = "bench.test", "44.0.0.1", 8080
ROUNDS, MEBIBYTES, CONNECTIONS = 5, 512, 200
LEAST_SPEEDUP, MOST_COST = 4.0, 0.5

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

Curl = Callable[[list[str]], str]


def _output(*command: object, **options: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def _contenders(folder: Path) -> dict[str, Curl]:
    site = Site(folder)
    site.deploy({"bench": site.plugin("bench", PLUGIN, network=[f"{NAME}:{PORT}"], exec=["curl"])})
    settings = folder / "srt.json"
    # It lets a name lead to an address of this machine only if that address is listed too.
    network = {"allowedDomains": [NAME, f"{ADDRESS}:{PORT}"], "deniedDomains": []}
    files = {"denyRead": [], "allowWrite": [], "denyWrite": []}
    settings.write_text(json.dumps({"network": network, "filesystem": files}))
    options = {"cwd": site.workspace, "env": site.environment()}

    def srt(*args: str) -> str:
        return _output(NODE, SRT, "--settings", settings, "-c", shlex.join(["curl", *args]), **options)

    return {
        "direct": lambda args: _output("curl", *args, **options),
        "dshgate": lambda args: site.call("curl", {"args": args}, status=0)["text"],
        "srt tunnel": lambda args: srt("--proxytunnel", *args),
        "srt proxy": lambda args: srt("--proxy-header", "Connection: close", *args),
    }


def _seconds(curl: Curl, path: str, size: int) -> float:
    """The median transfer, having made sure that each was whole and on a connection of its own."""
    report = "%{http_code} %{size_download} %{num_connects} %{time_total}\n"
    lines = curl(["-sS", "-o", os.devnull, "-w", report, f"http://{NAME}:{PORT}{path}"]).splitlines()
    if bad := [line for line in lines if not line.startswith(f"200 {size} 1 ")]:
        raise RuntimeError(f"a transfer went wrong: {bad[0]}")
    return median(float(line.split()[-1]) for line in lines)


@contextmanager
def _server() -> Iterator[None]:
    with subprocess.Popen([NODE, "-e", SERVER], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def _measure_here(rounds: int) -> dict[str, dict[str, float]]:
    enter_private_network()
    with (
        tempfile.TemporaryDirectory(prefix="dshgate-bench-") as scratch,
        own_addresses(ADDRESS),
        own_files(Path(scratch), {"/etc/hosts": f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n"}),
        _server(),
    ):
        contenders = _contenders(Path(scratch))
        speeds, costs = ({name: [] for name in contenders} for _ in range(2))
        for _ in range(rounds):
            for name, curl in contenders.items():
                speeds[name].append(MEBIBYTES / _seconds(curl, "/large", MEBIBYTES * 2**20))
                costs[name].append(1000 * _seconds(curl, f"/empty?[1-{CONNECTIONS}]", 0))
    return {"mib_per_second": _medians(speeds, max), "ms_per_connection": _medians(costs, min)}


def _medians(samples: dict[str, list[float]], better: Callable[[float, float], float]) -> dict[str, float]:
    figures = {name: median(values) for name, values in samples.items()}
    figures["srt"] = better(figures.pop("srt tunnel"), figures.pop("srt proxy"))
    return figures


def measure(rounds: int = ROUNDS) -> dict[str, dict[str, float]]:
    """{"mib_per_second" | "ms_per_connection": {"direct" | "dshgate" | "srt": median}}."""
    missing = [program for program in ("curl", "bwrap", "socat", "rg") if not shutil.which(program)]
    if missing or not SRT.exists():
        raise SystemExit(f"the egress benchmark needs {', '.join(missing) or '`npm ci` in bench/npm'}")
    # In a child, so that the caller stays in its own namespaces.
    code = f"import json, bench.egress as b; print(json.dumps(b._measure_here({rounds})))"
    return json.loads(_output(sys.executable, "-c", code, cwd=REPOSITORY))


def main() -> int:
    speed, cost = measure().values()
    print(f"{'':10}{'MiB/s':>8}{'ms per new connection':>24}")
    for name in speed:
        print(f"{name:10}{speed[name]:8.0f}{cost[name]:24.3f}")
    speedup, share = speed["dshgate"] / speed["srt"], cost["dshgate"] / cost["srt"]
    print(f"throughput: {speedup:.1f}x srt's (at least {LEAST_SPEEDUP:g}x is wanted)")
    print(f"a new connection: {share:.2f}x srt's (at most {MOST_COST:g}x is wanted)")
    return 0 if speedup >= LEAST_SPEEDUP and share <= MOST_COST else 1


if __name__ == "__main__":
    sys.exit(main())
