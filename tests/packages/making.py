"""Packages, archives and a store to put them in, for the tests of sources."""

import gzip
import io
import json
import os
import stat
import subprocess
import tarfile
import warnings
import zipfile
from pathlib import Path

from dshgate.gateway.packages.sources import acquire
from dshgate.gateway.packages.store import Store
from dshgate.policy.models import RemoteSettings
from dshgate.sandbox_node.sidecar import NODE

NPM = [NODE, str(Path(NODE).parents[1] / "lib/node_modules/npm/bin/npm-cli.js")]
END = bytes(1024)


def manifest(name, version="1.0.0", **fields):
    return json.dumps({"name": name, "version": version} | fields)


def write(folder, files):
    """`files` maps a path to text, or to a Path for a link to it."""
    for path, content in files.items():
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            file.symlink_to(content)
        else:
            file.write_text(content)
    return folder


def contents(folder):
    """Every file's text by path. A link or any other kind of thing fails the test."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            assert stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFREG, stat.S_IFDIR), path
            if path.is_file():
                found[str(path.relative_to(folder))] = path.read_text(errors="surrogateescape")
    return found


def member(name, data="", kind=tarfile.REGTYPE, format=tarfile.PAX_FORMAT, **fields):
    """One tar member's blocks. `fields` may lie about it."""
    data = data.encode() if isinstance(data, str) else data
    info = tarfile.TarInfo(name)
    for key, value in ({"type": kind, "size": len(data)} | fields).items():
        setattr(info, key, value)
    return info.tobuf(format) + data + bytes(-len(data) % 512)


def symlink(name, target):
    return member(name, kind=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return member(name, kind=tarfile.LNKTYPE, linkname=target)


def tgz(*blocks):
    return gzip.compress(b"".join(blocks) + END, 1, mtime=0)


def tarball(files, top="package/", comment=None):
    header = tarfile.TarInfo.create_pax_global_header({"comment": comment}) if comment else b""
    make = {True: symlink, False: member}
    return tgz(header, *(make[isinstance(data, Path)](top + name, data) for name, data in files.items()))


def zipped(*entries, method=zipfile.ZIP_DEFLATED):
    """Each entry is (name, text) or (name, text, mode)."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, warnings.catch_warnings(action="ignore"):
        for name, text, *mode in entries:
            info = zipfile.ZipInfo(name)
            info.external_attr = (mode[0] if mode else stat.S_IFREG | 0o644) << 16
            archive.writestr(info, text, method)
    return buffer.getvalue()


def npm(site, *args, cwd):
    environment = site.environment(npm_config_offline="true", npm_config_update_notifier="false")
    done = subprocess.run([*NPM, *map(str, args)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def take(site, source, remote=None, **options):
    """Acquire a source, or an archive given as bytes."""
    if isinstance(source, bytes):
        (site.folder / "given.archive").write_bytes(source)
        source = "./given.archive"
    return acquire(
        str(source), Store(site.state), base=site.folder, remote=remote or RemoteSettings(), **options
    )


def stored(site, source, **options):
    return Store(site.state).verify(take(site, source, **options).sha256)


def leftovers(site):
    return [path.name for folder in ("store", "staging") for path in site.state.folder(folder).iterdir()]


def required(root):
    """What the real Node gets from `require` of the stored package."""
    script = f"console.log(JSON.stringify(require({json.dumps(str(root))})))"
    return json.loads(subprocess.run([NODE, "-e", script], capture_output=True, check=True).stdout)
