"""`dshgate audit` as a deployer reads it."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from dshgate.gateway.jsonio import canonical
from dshgate.gateway.trust import audit_files
from dshgate.gateway.trust.audit import Audit
from tests.support.site import COMMAND

GRANT = "plugins:\n  notes:\n    network: [api.example.com]\n"


@pytest.fixture
def audit(site):
    site.write_policy({})
    with closing(Audit(site.state, site.policy)) as made, closing(Audit(site.state, Path("/other"))) as other:
        made.record("launch", plugin="notes")
        made.record(
            "call", plugin="notes", tool="notes_add", arguments=made.digest(canonical({"a": 1, "b": 2}))
        )
        made.record("denial", plugin="notes", kind="host", target="api.example.com:443", grant=GRANT)
        other.record("call", plugin="mail", tool="mail_send")
        yield made


FILTERS = {
    "": [1, 2, 3, 4],
    "--plugin mail": [4],
    "--event call --plugin notes": [2],
    "--event launch --event denial": [1, 3],
    "--tool *_add": [2],
    "--policy dshgate.yaml --last 2": [2, 3],
    "--since 1h": [1, 2, 3, 4],
    "--since 2999-01-01": [],
    '--arguments {"b":2,"a":1}': [2],
}


@pytest.mark.parametrize(("options", "expected"), FILTERS.items())
def test_filters(site, audit, options, expected):
    lines = site.run("audit", "--json", *options.split(), status=0).stdout.splitlines()
    assert [json.loads(line)["seq"] for line in lines] == expected


@pytest.mark.parametrize("options", ["--since soon", "--last -1", "--arguments {"])
def test_bad_options_are_named(site, options):
    assert options.split()[0] in site.run("audit", *options.split(), status=2).stderr


def test_a_denial_comes_with_the_lines_that_would_allow_it(site, audit):
    shown = site.run("audit", "--event", "denial", status=0).stdout
    assert "notes kind=host target=api.example.com:443" in shown and "network: [api.example.com]" in shown


def test_a_plugins_text_cannot_pass_for_a_record_or_move_the_cursor(site, audit):
    audit.record("denial", plugin="notes", target="x\n     9 call \x1b[2J\u202e status=0")
    _, line = site.run("audit", "--last", "1", status=0).stdout.splitlines()
    assert line.isprintable() and line.endswith('\\u202e status=0"')


def test_a_damaged_line_is_named_and_the_rest_is_shown(site, audit):
    log = site.state.root / "audit.jsonl"
    log.write_bytes(log.read_bytes().replace(b"notes_add", b"notes_get"))
    done = site.run("audit", status=0)
    assert "line 2" in done.stderr and "mail_send" in done.stdout and "notes_get" not in done.stdout
    assert (
        "record 2 (line 2" in json.loads(site.run("audit", "--verify", "--json", status=3).stdout)["reason"]
    )


def test_no_log_is_no_error(site):
    assert "no record yet" in site.run("audit", "--verify", status=0).stdout
    assert site.run("audit", status=0).stdout == ""


def test_follow_misses_and_repeats_nothing_across_rotations(site, audit, monkeypatch):
    monkeypatch.setattr(audit_files, "FILE_BYTES", 3000)
    command = [*COMMAND, "audit", "--follow", "--json", "--event", "call", "--last", "1"]
    with subprocess.Popen(command, env=site.environment(), stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["tool"] == "mail_send"
            for batch in (range(1), range(1, 40), range(40, 42)):
                for n in batch:
                    audit.record("call", n=n)
                assert [json.loads(follower.stdout.readline())["n"] for _ in batch] == list(batch)
        finally:
            follower.kill()


def test_a_log_of_format_1_still_verifies(site):
    """Never regenerate these files: they stand for the logs that deployers already have."""
    shutil.copytree(Path(__file__).parent / "audit-v1", site.state.root)
    assert "records 4 to 12 are intact" in site.run("audit", "--verify", status=0).stdout
    assert "/srv/笔记" in site.run("audit", "--event", "denial", status=0).stdout
    with closing(Audit(site.state, site.policy)) as audit:
        audit.record("launch")
    assert "records 4 to 13 are intact" in site.run("audit", "--verify", status=0).stdout
