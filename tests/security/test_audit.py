"""The audit log under several writers, kills, rotation, floods, a full disk and tampering."""

import fcntl
import hashlib
import json
import os
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.errors import Refused
from dshgate.gateway.state import State
from dshgate.gateway.trust import audit as audit_module
from dshgate.gateway.trust import audit_files, audit_flood
from dshgate.gateway.trust.audit import Audit, read_records, verify_log
from dshgate.gateway.trust.audit_chain import EMPTY, Head, encode_fields, parse_line, seal
from tests.support.site import eventually

WRITER = """
import sys
from pathlib import Path
from dshgate.gateway.state import State
from dshgate.gateway.trust import audit_files
from dshgate.gateway.trust.audit import Audit
name, count, audit_files.FILE_BYTES, audit_files.ROTATED_FILES = sys.argv[1], *map(int, sys.argv[2:])
audit = Audit(State.from_environment(), Path("/policy"))
print(flush=True)
sys.stdin.read()
for n in range(count):
    audit.record("call", plugin=name, n=n)
"""


def start_writers(site, names, count, file_bytes, files):
    """They begin together, once all have finished their imports."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": site.environment()}
    command = [sys.executable, "-c", WRITER]
    writers = [
        subprocess.Popen([*command, name, *map(str, (count, file_bytes, files))], **pipes) for name in names
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
        writer.stdout.close()
    return writers


@pytest.fixture
def audit(site):
    with closing(Audit(site.state, site.policy)) as made:
        yield made


@pytest.fixture
def log(site):
    return site.state.root / "audit.jsonl"


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(audit_files, "FILE_BYTES", 2000)
    monkeypatch.setattr(audit_files, "ROTATED_FILES", 3)


def fill(audit, count):
    for n in range(count):
        audit.record("call", plugin="notes", n=n)


def events(site, event):
    return [record for record in read_records(site.state) if record["event"] == event]


def test_log_and_key_are_private(site, audit, log):
    audit.record("call", arguments=audit.digest(b"{}"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (log, log.with_suffix(".key"))] == [0o600] * 2


def test_a_short_argument_cannot_be_guessed_from_the_log(site, audit, tmp_path):
    pin = b'{"pin":1234}'
    assert audit.digest(pin) == Audit(site.state, site.policy).digest(pin) != audit.digest(b'{"pin":1235}')
    assert audit.digest(pin) != Audit(State(tmp_path / "guesser"), site.policy).digest(pin)


def test_several_processes_make_one_chain_through_rotations(site):
    for writer in start_writers(site, "abcd", 2000, 100_000, 1000):
        assert writer.wait() == 0
    assert verify_log(site.state)[0].head.seq == 8000
    records = list(read_records(site.state))
    for name in "abcd":
        assert [record["n"] for record in records if record["plugin"] == name] == list(range(2000))


def test_writers_that_take_turns_see_each_others_records(site, audit):
    with closing(Audit(site.state, site.policy)) as other:
        for writer in [audit, other] * 3:
            fill(writer, 1)
    assert verify_log(site.state)[0].head.seq == 6


def test_a_writer_waits_for_the_one_that_holds_the_log(site, audit):
    fill(audit, 1)
    with ThreadPoolExecutor(1) as pool, (site.state.root / audit_files.LOCK_NAME).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        writing = pool.submit(fill, audit, 1)
        with pytest.raises(TimeoutError):
            writing.result(0.2)
    assert verify_log(site.state)[0].head.seq == 2


def test_threads_and_gateways_in_one_process_make_one_chain(site, audit):
    with closing(Audit(site.state, site.policy)) as other, ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, [audit, audit, other, other], [500] * 4))
    assert verify_log(site.state)[0].head.seq == 2000


def test_chain_survives_writers_killed_at_any_moment(site):
    for _ in range(3):
        goal = verify_log(site.state)[0].head.seq + 500
        writers = start_writers(site, "abc", 10**9, 1000, 2)
        try:
            eventually(lambda goal=goal: verify_log(site.state)[0].head.seq > goal)
        finally:
            for writer in writers:
                writer.kill()
        assert [writer.wait() for writer in writers] == [-signal.SIGKILL] * 3
    assert "intact" in site.run("audit", "--verify", status=0).stdout


@pytest.mark.parametrize("kept", [1, 60, -1])
def test_a_record_torn_by_a_kill_is_dropped_and_noted(site, audit, log, kept):
    fill(audit, 3)
    *whole, last = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(whole) + last[:kept])
    assert "unfinished record" in site.run("audit", "--verify", status=0).stderr
    with closing(Audit(site.state, site.policy)) as successor:
        successor.record("launch")
    assert verify_log(site.state)[1] == 0
    assert [record["event"] for record in read_records(site.state)] == ["call", "call", "repair", "launch"]


def test_a_kill_in_the_middle_of_a_rotation_breaks_nothing(site, audit, log):
    fill(audit, 3)
    log.rename(f"{log}.3")
    with closing(Audit(site.state, site.policy)) as successor:
        successor.record("launch")
    assert verify_log(site.state)[0].head.seq == 4


def test_rotation_bounds_the_log_and_keeps_the_chain(site, audit, small_files):
    fill(audit, 300)
    files = list(site.state.root.glob("audit.jsonl*"))
    assert len(files) == 4 and all(path.stat().st_size < 2500 for path in files)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert verify_log(site.state)[0].first > 1
    assert events(site, "call")[-1]["n"] == 299


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_rotated_file_that_someone_removed_is_missed(site, audit, small_files, which):
    fill(audit, 100)
    gone = audit_files.rotated_files(site.state.root)[which]
    first = parse_line(gone.read_bytes().splitlines(keepends=True)[0])["seq"]
    gone.unlink()
    with pytest.raises(Refused, match=rf"broken at record {first}\b"):
        verify_log(site.state)


def resealed(lines, index):
    """The record with another plugin's name, and a hash to match."""
    before = parse_line(lines[index - 1])
    members = encode_fields({"time": before["time"], "event": "call", "policy": "/p", "plugin": "other"})
    return seal(Head(before["seq"], before["hash"]), members)[0]


TAMPERING = {
    "edited": (lambda lines: [*lines[:2], lines[2].replace(b"notes", b"other"), *lines[3:]], 3, "altered"),
    "last edited": (lambda lines: [*lines[:4], lines[4].replace(b"notes", b"other")], 5, "altered"),
    "resealed": (lambda lines: [*lines[:2], resealed(lines, 2), *lines[3:]], 4, "replaced"),
    "removed": (lambda lines: lines[:2] + lines[3:], 3, "removed"),
    "first removed": (lambda lines: lines[1:], 1, "gone"),
    "swapped": (lambda lines: [lines[0], lines[2], lines[1], *lines[3:]], 2, "reordered"),
    "repeated": (lambda lines: lines[:2] + lines[1:], 3, "reordered"),
    "not JSON": (lambda lines: [lines[0], b"\xff\n", *lines[1:]], 2, "not JSON"),
    "a later format": (lambda lines: [*lines, b'{"v":2}\n'], 6, "version 1"),
}


@pytest.mark.parametrize(("change", "first_bad", "cause"), TAMPERING.values(), ids=TAMPERING)
def test_verify_names_the_first_bad_record(site, audit, log, change, first_bad, cause):
    fill(audit, 5)
    verify_log(site.state)
    log.write_bytes(b"".join(change(log.read_bytes().splitlines(keepends=True))))
    with closing(Audit(site.state, site.policy)) as successor:
        successor.record("launch")
    assert events(site, "launch"), "damage must not stop the logging"
    with pytest.raises(Refused, match=rf"broken at record {first_bad}\b.*{cause}"):
        verify_log(site.state)


def test_a_cut_tail_shows_against_a_hash_kept_elsewhere(site, audit, log):
    fill(audit, 5)
    kept = json.loads(site.run("audit", "--verify", "--json", status=0).stdout)["hash"]
    fill(audit, 1)
    site.run("audit", "--verify", "--expect", kept, status=0)
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:3]))
    assert "cut short" in site.run("audit", "--verify", "--expect", kept, status=3).stderr


def test_a_log_deleted_under_a_running_gateway_shows(site, audit, log):
    fill(audit, 5)
    log.unlink()
    fill(audit, 1)
    with pytest.raises(Refused, match="before 6 are gone"):
        verify_log(site.state)


@pytest.mark.parametrize("event", ["denial", "connection", "ask"])
def test_a_flood_does_not_wash_out_the_history(site, audit, monkeypatch, event):
    monkeypatch.setattr(audit_files, "FILE_BYTES", 100_000)
    audit.record("pin", plugin="noisy")
    for n in range(10_000):
        audit.record(event, plugin="noisy", kind="read", target=f"/{n}/{'x' * 200}")
    audit.record(event, plugin="quiet", kind="read", target="/etc/motd")
    assert events(site, "suppressed"), "the flood must show before the gateway ends"
    audit.close()
    assert events(site, "pin") and events(site, event)[-1]["plugin"] == "quiet"
    assert len(events(site, event)) + sum(record["count"] for record in events(site, "suppressed")) == 10_001


def test_a_retry_loop_leaves_room_for_a_new_denial_and_the_allowance_renews(site, audit, monkeypatch):
    for target in ["/same"] * 5000 + ["/new"]:
        audit.record("denial", plugin="notes", kind="read", target=target)
    assert [record["target"] for record in events(site, "denial")] == ["/same"] * audit_flood.REPEATS + [
        "/new"
    ]
    monkeypatch.setattr(audit_module, "WINDOW", 0)
    audit.record("denial", plugin="notes", kind="read", target="/same")
    assert events(site, "denial")[-1]["target"] == "/same"


@contextmanager
def room_for(size):
    """The kernel cuts a write short at this file size and fails the next, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_fails_no_call_and_what_was_lost_is_counted(site, audit, log, monkeypatch, caplog):
    monkeypatch.setattr(audit_module, "MAX_BACKLOG", 10)
    fill(audit, 2000)
    size = log.stat().st_size
    with room_for(size + 50):
        fill(audit, 25)
    assert log.stat().st_size == size and caplog.text.count("cannot write") == 1
    audit.record("kill")
    verify_log(site.state)
    later = [record.get("count", record["event"]) for record in read_records(site.state)][2000:]
    assert later == ["call"] * 10 + [15, "kill"]


@given(
    st.text(st.characters(), max_size=50) | st.sampled_from(["\ud800", "x" * 10**6, '"}\n{"v":1']),
    st.integers(),
)
def test_any_field_makes_one_bounded_printable_line(text, number):
    fields = {"time": "now", "event": "denial", "policy": "/p", "target": text, "n": number}
    line, head = seal(EMPTY, encode_fields(fields))
    assert len(line) < 60_000 and line[:-1].decode().isprintable()
    assert parse_line(line)["hash"] == head.hash == hashlib.sha256(line.rpartition(b',"hash"')[0]).hexdigest()


def test_closing_leaves_no_descriptor(site, small_files):
    before = set(os.listdir("/proc/self/fd"))
    with closing(Audit(site.state, site.policy)) as audit:
        fill(audit, 100)
    verify_log(site.state)
    assert set(os.listdir("/proc/self/fd")) <= before


def test_a_plugins_life_is_in_the_log_and_its_arguments_are_not(site, log):
    body = """tool('echo', a => a.text)
    tool('dial', () => fetch('http://unlisted.example/').catch(() => { throw new Error('refused') }))
    tool('hog', async () => { for (const all = []; ; await sleep(5)) all.push(Buffer.alloc(1 << 23, 1)) })"""
    site.deploy({"notes": site.plugin("notes", body, limits={"memory": "128MiB"})})
    assert site.call("echo", {"text": "private words"})["ok"]
    assert not site.call("dial")["ok"] and not site.call("hog")["ok"]
    seen = {record["event"] for record in read_records(site.state) if record.get("plugin") == "notes"}
    assert seen >= {"pin", "launch", "call", "denial", "kill"}
    assert b"private" not in log.read_bytes().replace(os.fsencode(site.root), b"")
    assert "tool=echo" in site.run("audit", "--arguments", '{"text": "private words"}', status=0).stdout
    assert "network:" in site.run("audit", "--event", "denial", status=0).stdout
    site.run("audit", "--verify", status=0)
