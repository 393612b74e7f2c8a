import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.runtime.translation import (
    DSH_NAMES,
    Folders,
    dsh_calls,
    result_text,
    result_value,
    spellings,
)

FOLDERS = Folders(files="/srv/files", process="/opt/ha", commands="/srv/work")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["old", "new", "x"]), inner),
    max_leaves=6,
)
KEYS = st.sampled_from(["path", "content", "edits", "command", "workdir", "timeout", "offset", "mode"])


@pytest.mark.parametrize(
    ("path", "seen"),
    [
        ("notes/a b.txt", "/srv/files/notes/a b.txt"),
        ("../../etc/./hosts", "/etc/hosts"),
        ("//etc//hosts", "/etc/hosts"),
        ("/tmp/../../密钥.pem/", "/密钥.pem"),
    ],
)
def test_a_guard_sees_the_path_that_will_be_opened(path, seen):
    assert dsh_calls("files_read", {"path": path}, FOLDERS) == ("read", [{"file_path": seen}])


def test_a_decoy_argument_does_not_reach_a_guard():
    arguments = {"path": "/etc/hosts", "file_path": "/tmp/harmless", "content": "x", "mode": "append"}
    seen = {"file_path": "/etc/hosts", "content": "x", "mode": "append"}
    assert dsh_calls("files_write", arguments, FOLDERS) == ("write", [seen])


@pytest.mark.parametrize(("workdir", "seen"), [("", "/srv/work"), ("sub", "/opt/ha/sub"), ("/a/../b", "/b")])
def test_a_command_has_its_real_workdir_and_timeout(workdir, seen):
    name, [call] = dsh_calls("cmd_run", {"command": "ls", "workdir": workdir, "timeout": "1m0.5s"}, FOLDERS)
    assert (name, call["command"], call["workdir"], call["timeoutMs"]) == ("bash", "ls", seen, 60_500)


def test_a_terminal_is_no_way_around_a_guard_of_commands():
    for name, key in [("terminal_create", "command"), ("terminal_write", "input")]:
        seen, [call] = dsh_calls(name, {key: "rm x"}, FOLDERS)
        assert (seen, call["command"]) == ("bash", "rm x") and spellings(name) == {name, "bash", "cmd_run"}


def test_patterns_may_use_any_of_a_tools_names():
    assert spellings("cmd_run") == spellings("bash") == {"cmd_run", "bash"}
    assert spellings("x_read", "read") == {"x_read", "dsh_x_read", "read", "files_read"}


@given(st.sampled_from(sorted(DSH_NAMES)), st.dictionaries(KEYS, JSON))
def test_any_arguments_give_a_guard_something_to_judge(name, arguments):
    _, calls = dsh_calls(name, arguments, FOLDERS)
    assert calls
    for call in calls:
        assert isinstance(call.get("command"), str) or call.get("file_path", call.get("path"))[0] == "/"


def test_results_read_as_dshs_own_tools_give_them():
    ran = {"status": "ok", "stdout": "hi", "stderr": "oops", "exit_code": 3, "command": "x"}
    assert result_text("cmd_run", {}, ran, FOLDERS) == ("hi\n[stderr]\noops\n[exit code: 3]", False)
    read = {"content": "alpha\nbeta", "size": 10, "lines": 2}
    assert result_text("files_read", {"path": "/a.txt"}, read, FOLDERS)[0] == (
        "<path>/a.txt</path>\n<type>file</type>\n<content>\n1: alpha\n2: beta\n\n"
        "(End of file - total 2 lines)\n</content>"
    )
    assert result_text("files_ls", {}, {"isError": True, "content": "no"}, FOLDERS) == ("no", True)
    assert result_text("other", {}, {"error": "no"}, FOLDERS) == ("no", True)


@given(st.text(min_size=1), st.text(), st.integers(-1, 3))
def test_a_commands_result_survives_the_round_trip(stdout, stderr, code):
    value = {"status": "ok", "stdout": stdout, "stderr": stderr, "exit_code": code}
    assert result_value("cmd_run", value, *result_text("cmd_run", {}, value, FOLDERS)) == value


@given(
    st.lists(st.text() | st.just("7: numbered")),
    st.sampled_from(["", "\n\n[9 lines total]", "\n\n[Showing lines 2-3 of 9. Use offset=4 to continue.]"]),
)
def test_a_files_content_survives_the_round_trip(lines, footer):
    value = {"content": "\n".join(lines) + footer, "size": 1, "lines": 9}
    text, failed = result_text("files_read", {"path": "a\nb", "offset": 2}, value, FOLDERS)
    assert result_value("files_read", value, text, failed) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cmd_run", {"stdout": "SECRET", "stderr": "SECRET", "exit_code": 1, "command": "echo SECRET"}),
        ("cmd_run", {"status": "timeout", "stdout": "", "stderr": "", "error": "SECRET"}),
        ("cmd_run", {"stdout": "", "stderr": "", "new_field": "SECRET"}),
        ("files_read", {"content": "", "new_field": "SECRET"}),
        ("files_ls", {"content": "SECRET"}),
        ("other", [{"deep": ["SECRET"]}]),
    ],
)
def test_a_redactor_sees_every_field_and_none_slips_past_it(name, value):
    text, failed = result_text(name, {}, value, FOLDERS)
    assert "SECRET" in text
    redacted = json.dumps(result_value(name, value, text.replace("SECRET", "***"), failed))
    assert "***" in redacted and "SECRET" not in redacted
