"""Pinning a large package, and checking it before a launch."""

import io
import itertools
import json
import os
import random
import sys
import tarfile
from functools import partial

from bench.contenders import PROGRAMS
from bench.figures import Comparison, expect, in_turns, milliseconds
from bench.hosts import DSHGATE
from dshgate.gateway.packages.store import Store

USUAL_FILES = 10_000
# A small parent, since a child's peak RSS starts from its parent's. Its few ms count against dshgate.
_PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(bool(status))
"""
_HASH = "find . -type f -print0 | xargs -0 sha256sum"


def _members(count):
    """The plugin, and source-like files of 4 KiB on average, 20 to a folder."""
    yield "package.json", json.dumps({"name": "large", "version": "1.0.0", "type": "module"}).encode()
    yield "index.js", (PROGRAMS / "echo.js").read_bytes()
    dice = random.Random(1)
    words = [dice.randbytes(dice.randint(1, 5)).hex() for _ in range(2000)]
    text = " ".join(dice.choices(words, k=200_000)).encode()
    for number in range(count - 2):
        start, size = dice.randrange(len(text) // 2), int(dice.expovariate(1 / 4096))
        yield f"lib/{number // 400}/{number // 20}/{number}.js", text[start : start + size]


class Package:
    """An archive of so many files. Each pin and each unpacking of it starts from nothing."""

    def __init__(self, stage, count):
        self._stage, self._count, self._numbers = stage, count, itertools.count()
        self._archive = stage.root / f"{count}.tgz"
        with tarfile.open(self._archive, "w:gz", compresslevel=1, format=tarfile.USTAR_FORMAT) as archive:
            for path, data in _members(count):
                member = tarfile.TarInfo(f"package/{path}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))

    def _fresh_site(self):
        os.sync()  # or this turn would wait for the last one's writes
        return self._stage.another(f"{self._count}-{next(self._numbers)}")

    def pin(self):
        site = self._fresh_site()
        site.write_policy({"large": {"source": self._archive, "tools": {"*": "allow"}}})
        taken, output = site.timed([sys.executable, "-Sc", _PEAK, DSHGATE, "pin"])
        self.pin_memory = int(output.split()[-1]) / 1024
        pin = json.loads(site.lock.read_bytes())["plugins"]["large"]
        expect([tool["name"] for tool in pin["tools"]], ["echo"])
        self._store, self._sha256 = Store(site.state), pin["packages"][0]["sha256"]
        expect(sum(len(files) for _, _, files in os.walk(self._store.path(self._sha256))), self._count)
        return taken

    def _hashed(self, site, script, *args):
        taken, output = site.timed(["sh", "-ec", f"{script}; {_HASH}", "sh", *args])
        expect(output.count(b"\n"), self._count)
        return taken

    def untar_and_hash(self):
        return self._hashed(self._fresh_site(), 'tar -xzf "$1"; cd package', self._archive)

    def check(self):
        """Of the last pin, as is `hash`."""
        return milliseconds(self._store.verify, self._sha256)

    def hash(self):
        return self._hashed(self._stage, 'cd "$1"', self._store.path(self._sha256))


def pin(stage):
    """`dshgate pin` of a 10,000-file archive, and the check of that package before each launch."""
    package = Package(stage, USUAL_FILES)
    compared = partial(_compared, f"{USUAL_FILES:,} files")
    yield compared("Pin", package.pin, "tar and sha256sum", package.untar_and_hash, 0.5, rounds=3)
    yield compared("Launch check", package.check, "sha256sum", package.hash, 10, rounds=9)


def _compared(size, case, ours, peer, theirs, wanted, rounds):
    times = in_turns({"ours": ours, peer: theirs}, rounds)
    return Comparison(f"{case}, {size}", times["ours"], peer, times[peer], wanted)
