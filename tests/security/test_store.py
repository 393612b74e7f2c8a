"""Only pinned bytes leave the store, whatever happens to it or to whoever is writing to it."""

import contextvars
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages import store as store_module
from dshgate.gateway.packages.store import Store
from tests.packages.making import contents, leftovers, take, tarball, write

FILES = {"package.json": "{}", "lib/a.js": "AAAA", "lib/b.js": "BBBB"}
ACQUIRE = """
import os, signal, sys
from pathlib import Path
from dshgate.gateway.errors import Refused
from dshgate.gateway.packages.sources import acquire
from dshgate.gateway.packages.store import Store
from dshgate.gateway.state import State
from dshgate.policy.models import RemoteSettings
store = Store(State.from_environment())
def pin(source="./p"):
    return acquire(source, store, base=Path.cwd(), remote=RemoteSettings()).sha256
"""


@pytest.fixture
def store(site):
    write(site.folder / "p", FILES)
    return Store(site.state)


def start(site, script):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", ACQUIRE + script], cwd=site.folder, env=site.environment(), **options
    )


def rewrite_keeping_times(root):
    before = (root / "lib/a.js").stat()
    (root / "lib/a.js").write_text("EVIL")
    os.utime(root / "lib/a.js", ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_for_link(root):
    copy = shutil.copy(root / "lib/a.js", root.parent / "copy")
    (root / "lib/a.js").unlink()
    (root / "lib/a.js").symlink_to(copy)


def swap_names(root):
    for old, new in (("a.js", "t"), ("b.js", "a.js"), ("t", "b.js")):
        (root / "lib" / old).rename(root / "lib" / new)


TAMPERING = {
    "same size and times": rewrite_keeping_times,
    "added": lambda root: (root / "lib/c.js").write_text(""),
    "added at the root": lambda root: (root / "c.js").write_text(""),
    "removed": lambda root: (root / "lib/b.js").unlink(),
    "link to the same bytes": swap_for_link,
    "names swapped": swap_names,
    "pipe": lambda root: os.mkfifo(root / "lib/pipe"),
    "all gone": shutil.rmtree,
}


@pytest.mark.parametrize("case", TAMPERING)
def test_changed_entry_is_refused_until_it_is_refilled(site, store, case):
    pinned = take(site, "./p")
    root = store.path(pinned.sha256)
    for path in (root, root / "lib", root / "lib/a.js"):
        path.chmod(0o755)
    assert store.verify(pinned.sha256) == root  # the bytes are still the pinned ones
    TAMPERING[case](root)
    with pytest.raises(Refused, match="dshgate pin"):
        store.verify(pinned.sha256)
    assert take(site, "./p", pinned=pinned) == pinned
    assert contents(store.verify(pinned.sha256)) == FILES


def test_a_change_is_seen_in_any_of_many_files(site, store):
    write(site.folder / "p", {f"many/{n}": "x" for n in range(600)})
    sha256 = take(site, "./p").sha256
    for file in (store.path(sha256) / "many" / str(n) for n in range(0, 600, 59)):
        file.chmod(0o644)
        store.verify(sha256)
        file.write_text("y")
        assert not store.is_intact(sha256)
        file.write_text("x")


def test_entry_under_another_hash_is_refused(site, store):
    sha256 = take(site, "./p").sha256
    store.path(sha256).parent.rename(store.path("0" * 64).parent)
    with pytest.raises(Refused, match=f"{sha256}.*{'0' * 64}"):
        store.verify("0" * 64)


def test_hash_from_a_lock_cannot_name_another_path(store):
    with pytest.raises(Refused, match="not a sha256"):
        store.verify("../" * 3 + "site/p")


@pytest.mark.parametrize("seal", [None, b"", b"\0" * 40])
def test_unchanged_entry_is_hashed_at_most_once(site, store, monkeypatch, seal):
    sha256 = take(site, "./p").sha256
    if seal is not None:
        store.path(sha256).with_name("seal").write_bytes(seal)
        store.verify(sha256)
    monkeypatch.setattr(store_module, "file_digests", None)
    assert contents(store.verify(sha256)) == FILES


def test_entry_is_a_read_only_copy_for_every_uid_in_a_private_folder(site, store):
    write(site.folder / "p", {"run": "#!/bin/sh\n"})
    previous = os.umask(0o077)
    try:
        root = store.verify(take(site, "./p").sha256)
    finally:
        os.umask(previous)
    write(site.folder / "p", {"lib/a.js": "edited"})
    assert (root / "lib/a.js").read_text() == "AAAA"
    modes = {name: stat.S_IMODE((root / name).stat().st_mode) for name in (".", "lib", "lib/a.js", "run")}
    assert modes == {".": 0o555, "lib": 0o555, "lib/a.js": 0o444, "run": 0o555}
    assert stat.S_IMODE(site.state.root.stat().st_mode) == 0o700


def test_refill_refuses_a_changed_source_with_both_hashes(site, store):
    pinned = take(site, "./p")
    write(site.folder / "p", {"lib/a.js": "AAAB"})
    assert take(site, "./p", pinned=pinned) == pinned  # the store still has it
    changed = take(site, "./p").sha256
    store.collect(set())
    with pytest.raises(Refused, match=f"{changed}.*{pinned.sha256}"):
        take(site, "./p", pinned=pinned)
    assert leftovers(site) == []


def test_collect_spares_what_is_kept_or_held(site, store):
    kept, held, unused = (take(site, tarball({"package.json": "{}", "a": text})).sha256 for text in "abc")
    with store.hold(held):
        assert store.collect({kept}) == (1, pytest.approx(40, abs=40))
        assert sorted(leftovers(site)) == sorted([kept, held])
    assert store.collect({kept})[0] == 1
    with store.hold(unused), pytest.raises(Refused, match="not in the store"):
        store.verify(unused)


def test_failed_transaction_takes_back_only_what_it_added(site, store):
    earlier = take(site, "./p").sha256
    with pytest.raises(KeyError), store.transaction():
        take(site, "./p")
        with store.transaction():
            take(site, tarball({"package.json": "{ }"}))
        assert store.collect(set()) == (0, 0)
        raise KeyError
    assert leftovers(site) == [earlier]


def test_failed_pin_leaves_an_entry_that_another_pin_came_to_use(site, store):
    with pytest.raises(KeyError), store.transaction():
        sha256 = take(site, "./p").sha256
        assert start(site, "print(pin())").communicate()[0].strip() == sha256
        raise KeyError
    assert contents(store.verify(sha256)) == FILES


def test_dry_run_leaves_an_entry_that_a_refill_found_in_place(site, store):
    with store.transaction(keep=False):
        pinned = take(site, "./p")
        assert contextvars.Context().run(take, site, "./p", pinned=pinned) == pinned
    assert contents(store.verify(pinned.sha256)) == FILES


@pytest.mark.parametrize("second_is_kept", [False, True])
def test_entry_of_two_transactions_goes_only_if_both_take_it_back(site, store, second_is_kept):
    other, second = contextvars.Context(), store.transaction(keep=second_is_kept)
    with store.transaction(keep=False):
        sha256 = take(site, "./p").sha256
        other.run(second.__enter__)
        other.run(take, site, "./p")
    assert store.is_intact(sha256)
    other.run(second.__exit__, None, None, None)
    with store.transaction(keep=False):
        take(site, "./p")
    assert leftovers(site) == [sha256] * second_is_kept


def test_pins_at_once_agree(site, store):
    write(site.folder / "p", {f"many/{n}": str(n) for n in range(200)})
    with ThreadPoolExecutor(6) as pool:
        (sha256,) = set(pool.map(lambda _: take(site, "./p").sha256, range(12)))
    assert leftovers(site) == [sha256]
    assert len(contents(store.verify(sha256))) == 203


KILLED_AT_EVERY_STEP = """
pin()
for step in range(1, 1000):
    store.collect(set())
    if (child := os.fork()) == 0:
        left = [step]
        def hook(event, _):
            if event in ("open", "os.mkdir", "os.rename", "os.chmod", "os.remove", "os.rmdir"):
                left[0] -= 1
                if not left[0]:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        pin()
        store.collect(set())
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    for entry in os.listdir(store.state.folder("store")):
        store.verify(entry)
    store.verify(pin())
    assert os.listdir(store.state.folder("staging")) == []
    if status == 0:
        break
print(step)
"""


def test_a_kill_at_any_step_leaves_whole_entries_and_no_litter(site, store):
    assert 20 < int(start(site, KILLED_AT_EVERY_STEP).communicate()[0]) < 999


FULL_DISK = """
import ctypes
from tests.support.isolation import CLONE_NEWNS, unshare
unshare(CLONE_NEWNS)
mount = ctypes.CDLL(None).mount
assert mount(None, b"/", None, 0x44000, None) == 0  # MS_REC | MS_PRIVATE
assert mount(b"tmpfs", bytes(store.state.folder()), b"tmpfs", 0, b"size=1m") == 0
small = pin()
for source in ("./big", "./big.tgz"):
    try:
        pin(source)
    except Refused as error:
        print(error)
store.verify(small)
assert os.listdir(store.state.folder("store")) == [small] and not os.listdir(store.state.folder("staging"))
assert mount(None, bytes(store.state.root), None, 32, b"nr_inodes=100") == 0  # MS_REMOUNT
try:
    for number in range(100):
        os.mkdir(store.state.root / str(number))
except OSError:
    print("collected", store.collect(set())[0])
"""


def test_full_disk_is_named_and_loses_nothing(site, store):
    big = {"package.json": "{}", "data": "x" * (2 << 20)}
    write(site.folder / "big", big)
    (site.folder / "big.tgz").write_bytes(tarball(big))
    child = start(site, FULL_DISK)
    output = child.communicate()[0]
    assert output.count("No space left on device") == 2 and output.endswith("collected 1\n")


def test_scratch_goes_whatever_a_plugin_left_in_it(site, store):
    with store.scratch() as folder:
        (folder / "link").symlink_to(site.folder / "p")
        fd = os.open(folder, os.O_RDONLY)
        for _ in range(2500):
            os.mkdir("deep", dir_fd=fd)
            parent, fd = fd, os.open("deep", os.O_RDONLY, dir_fd=fd)
            os.close(parent)
        os.mkdir("closed", 0, dir_fd=fd)
        os.close(fd)
    assert leftovers(site) == []
    assert contents(site.folder / "p") == FILES


LEAKS = {
    "file": {"l": Path("../private/key")},
    "folder": {"l": Path("../private")},
    "through an inner link": {"lib/up": Path("../.."), "l": Path("lib/up/private/key")},
    "a sibling with the same prefix": {"l": Path("../p-private/key")},
    "the repository's own secrets": {".git/config": "SECRET", "l": Path(".git/config")},
    "as a dependency": {
        "package.json": '{"dependencies": {"d": "*"}}',
        "node_modules/d": Path("../../private"),
    },
    "the repository as a dependency": {
        "package.json": '{"dependencies": {"d": "*"}}',
        ".git/config": "SECRET",
        "node_modules/d": Path("../.git"),
    },
    "as all dependencies": {"package.json": '{"dependencies": {"private": "*"}}', "node_modules": Path("..")},
    "in a dependency": {
        "package.json": '{"dependencies": {"d": "*"}}',
        "node_modules/d/l": Path("../../../private/key"),
    },
}


@pytest.mark.parametrize("case", LEAKS)
def test_link_in_a_folder_pulls_nothing_in_from_outside(site, store, case):
    write(site.folder, {"private/key": "SECRET", "private/package.json": "{}", "p-private/key": "SECRET"})
    write(site.folder / "p", LEAKS[case])
    with pytest.raises(Refused, match="link"):
        take(site, "./p")
    assert leftovers(site) == []


def test_link_within_a_folder_becomes_a_copy(site, store):
    write(site.folder / "p", {"l": Path("lib/a.js"), "absolute": site.folder / "p/lib"})
    write(site.folder, {"alias": Path("p")})
    copies = {"l": "AAAA", "absolute/a.js": "AAAA", "absolute/b.js": "BBBB"}
    assert contents(store.verify(take(site, "./alias").sha256)) == FILES | copies


@pytest.mark.parametrize("victim", ["lib", "lib/a.js"])
def test_link_swapped_in_after_listing_is_not_followed(site, store, monkeypatch, victim):
    from dshgate.gateway.packages.package import Package

    write(site.folder / "private", {"lib/a.js": "SECRET", "lib/b.js": "SECRET"})

    def list_then_swap(package):
        assert package.files
        (site.folder / "p" / victim).rename(site.folder / "moved")
        (site.folder / "p" / victim).symlink_to(site.folder / "private" / victim)

    monkeypatch.setattr(Package, "check_built", list_then_swap)
    with pytest.raises(Refused, match=r"changed while|symbolic links"):
        take(site, "./p")
    assert leftovers(site) == []


def test_state_folder_inside_a_source_stays_out(site, store):
    write(site.root, {"package.json": "{}", "state/policies/secret": "SECRET"})
    assert "SECRET" not in contents(store.verify(take(site, site.root).sha256)).values()


def test_a_source_that_holds_the_deployment_does_not_hand_it_to_the_plugin(site):
    site.plugin("p", "tool('own', () => fs.readdirSync(import.meta.dirname).sort())")
    for file in (site.folder / "plugins/p").iterdir():
        file.rename(site.folder / file.name)
    private = ("token", "workspace/notes", ".env.production", ".ssh/config", "key", "a_bundle.hmap")
    write(site.folder, dict.fromkeys((*private, "key.pub", ".env.example"), "hunter2"))
    (site.folder / "token").chmod(0o600)
    entry = {"source": ".", "tools": {"*": "allow"}}
    site.deploy({"p": entry})
    site.write_policy({"p": entry | {"secrets": {"T": {"from_file": "./token", "hosts": ["a.test"]}}}})
    assert f"holds a copy of {site.folder}/token" in site.run("check", status=0).stdout
    assert "removed file token" in site.run("update", "p", status=0).stdout
    assert "holds a copy" not in site.run("check", status=0).stdout
    assert site.call("own")["text"] == '[".env.example","index.js","key.pub","package.json"]'


def test_the_workspace_cannot_be_linked_in_as_a_dependency(site, store):
    needs = {"package.json": '{"dependencies": {"d": "*"}}', "node_modules/d": Path("../work/app")}
    write(site.folder / "p", needs | {"work/app/package.json": "{}"})
    with pytest.raises(Refused, match="link"):
        take(site, "./p", private=[site.folder / "p/work"])
    assert take(site, "./p", private=[site.folder])  # the default workspace lies around the source
