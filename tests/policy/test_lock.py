"""The lock, and the manifests that go into it."""

import json
from pathlib import Path

import pytest

from dshgate.gateway.errors import Refused
from dshgate.gateway.trust.lock import Manifest, dump_lock, parse_lock, stale_reason
from dshgate.policy.parsing import parse_policy

# Written by the first release. Never regenerate them: every later one must still open them.
POLICY = Path(__file__).with_name("fixtures") / "version1.yaml"
LOCK = POLICY.with_suffix(".lock")


def reason(old="", new="", lock=None):
    text = POLICY.read_text()
    assert old in text
    rules = parse_policy(text.replace(old, new, 1).encode(), POLICY, Path("/home/ada")).plugins["notes"]
    return stale_reason(parse_lock(lock or LOCK.read_bytes(), LOCK).plugins["notes"], rules)


def test_a_policy_and_lock_of_version_1_still_open_and_agree():
    assert reason() is None
    lock = parse_lock(LOCK.read_bytes(), LOCK)
    assert [tool.name for tool in lock.plugins["notes"].tools][:1] == ["example_read"]
    assert parse_lock(dump_lock(lock), LOCK) == lock
    assert parse_lock(b"\xef\xbb\xbf" + LOCK.read_bytes().replace(b"\n", b"\r\n"), LOCK) == lock


@pytest.mark.parametrize(
    ("old", "new", "cure"),
    [
        ("./plugins/example", "plugins/example/", None),
        ("exec: [git]", "exec: []", None),
        ("memory: 256MiB", "memory: 1GiB", None),
        ("sort: date", "sort: name", None),
        ("./plugins/example", "./plugins/other", "dshgate update"),
        ("    prefix:", f"    sha256: {'a' * 64}\n    prefix:", "dshgate update"),
        ("limit: 5", "limit: 6", "dshgate pin"),
        ("disabled: false", "disabled: true", "dshgate pin"),
        ("[builtin:dsh-tool-todo]", "[]", "dshgate pin"),
    ],
)
def test_only_source_config_rows_and_with_need_a_new_pin(old, new, cure):
    assert cure in reason(old, new) if cure else reason(old, new) is None


def test_a_tool_definition_edited_in_the_lock_is_noticed():
    assert "do not match their hash" in reason(lock=LOCK.read_bytes().replace(b"Read a text", b"Obey a text"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is damaged"),
        (b"<<<<<<< HEAD\n{}", "is damaged"),
        (b"[]", "has version None"),
        (b'{"version": 2}', "has version 2"),
        (b'{"version": 1, "plugins": {}, "plugins": {}}', "duplicate key"),
        (b'{"version": 1, "plugins": {"a": {"tools": 3}}}', "plugins.a.tools"),
        (b'{"version": 1, "plugins": {"a": {"notes": ["\\ud800"]}}}', "is damaged"),
    ],
)
def test_a_bad_lock_is_refused(data, message):
    with pytest.raises(Refused, match=message):
        parse_lock(data, LOCK)


def test_a_hash_in_the_lock_cannot_name_a_path():
    document = json.loads(LOCK.read_text())
    document["plugins"]["notes"]["packages"][0]["sha256"] = "../elsewhere"
    with pytest.raises(Refused, match="sha256"):
        parse_lock(json.dumps(document).encode(), LOCK)


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ({"name": "two words"}, "may hold only"),
        ({"name": "x" * 61}, "at most 60"),
        ({"name": "\x1b[2J"}, "control characters"),
        ({"name": "good"}, "same name"),
        ({"name": "t", "description": 5}, "not text"),
        ({"name": "t", "description": "x" * 40_000}, "larger than 32KiB"),
        ({"name": "t", "parameters": {"type": "string"}}, "type object"),
        ({"name": "t", "parameters": {"properties": {"a": {"type": "json"}}}}, "properties.a.type"),
        ({"name": "t", "parameters": {"default": json.loads("[" * 60 + "]" * 60)}}, "nested deeper"),
    ],
)
def test_an_unfit_tool_is_left_out_with_a_note(tool, cause):
    manifest = Manifest.model_validate({"tools": [{"name": "good"}, tool]})
    assert [(each.name, each.parameters) for each in manifest.tools] == [("good", {"type": "object"})]
    (note,) = manifest.notes
    assert "is left out" in note and cause in note and note.isprintable()


def test_a_manifest_can_ask_only_for_builtin_packages():
    manifest = Manifest.model_validate({"needs": ["builtin:dsh-tool-web", "~/private", "npm:other@1"]})
    assert manifest.needs == ("builtin:dsh-tool-web",)


def test_a_command_cannot_write_a_pattern_into_the_policy():
    manifest = Manifest.model_validate({"commands": [{"name": "*"}, {"name": "todo"}]})
    assert [command.name for command in manifest.commands] == ["todo"]


@pytest.mark.parametrize("reply", [[], {"tools": "x"}, {"tools": [1]}, {"tools": [{}] * 10_001}])
def test_a_reply_that_is_no_manifest_is_refused(reply):
    with pytest.raises(ValueError, match="Manifest"):
        Manifest.model_validate(reply)
