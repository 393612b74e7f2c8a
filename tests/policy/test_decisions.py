"""What the policy says about a call, and the lines that would change its mind."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.policy.cures import grant_for
from dshgate.policy.decisions import ArgumentCheck, RateLimiter, name_problem, rule_for
from dshgate.policy.models import PluginRules, Rate
from dshgate.policy.parsing import parse_policy

ACTIONS = ["allow", "ask", "deny"]


def rule(tools, name):
    return rule_for(PluginRules(source="x", tools=tools), name)


def test_no_match_is_deny():
    assert rule({"notes_*": "allow"}, "notes_add").action == "allow"
    assert rule({"notes_*": "allow"}, "Notes_add").action == "deny"
    assert rule({}, "notes_add").action == "deny"


@given(st.dictionaries(st.sampled_from(["*", "a*", "*b", "a?", "ab", "c*"]), st.sampled_from(ACTIONS)))
def test_an_exact_name_wins_and_then_the_strictest_glob(tools):
    globs = [action for pattern, action in tools.items() if pattern != "c*"]
    assert rule(tools, "ab").action == tools.get("ab", max(globs, key=ACTIONS.index, default="deny"))


def test_a_looser_glob_lifts_no_limit():
    found = rule(
        {
            "*": {"args": {"t": {"maxLength": 3}}, "rate": "1/s", "timeout": 9},
            "a*": {"args": {"t": {"minLength": 2}}, "rate": "2/min"},
            "*b": "allow",
        },
        "ab",
    )
    check = ArgumentCheck({}, found.args)
    assert [check.against_policy({"t": "x" * n}) is None for n in range(1, 5)] == [False, True, True, False]
    assert (found.rate, found.timeout) == (Rate(2, 60), 9)


@given(st.integers(1, 4), st.lists(st.integers(0, 7), max_size=40))
def test_no_window_holds_more_than_the_rate(count, gaps):
    limiter, now, admitted = RateLimiter(Rate(count, 10)), 0, []
    for gap in gaps:
        now += gap
        recent = [then for then in admitted if then > now - 10]
        assert limiter.admit(now) == (0 if len(recent) < count else recent[0] + 10 - now)
        admitted += [now] * (len(recent) < count)


def test_names_fit_every_host():
    assert name_problem("x" * 60) is None and name_problem("a-b_C9") is None
    for name in ("x" * 61, "", "a b", "a\n", "笔记", "dshgate_status", "cordis_run"):
        assert name_problem(name), name


def test_a_problem_names_the_argument_and_never_its_value():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    check = ArgumentCheck(schema, {"to": {"items": {"format": "email"}}})
    assert check.against_tool({"n": 1}) is None and check.against_policy({"to": ["a@b.example"]}) is None
    assert "required" in check.against_tool({})
    for problem, where in (
        (check.against_tool({"n": "hunter2"}), "n: "),
        (check.against_policy({"to": ["hunter2"]}), "to.0: "),
    ):
        assert problem.startswith(where) and "hunter2" not in problem


def test_a_schema_reads_no_file(tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps({"type": "string"}))
    with pytest.raises(ValueError, match="outside itself"):
        ArgumentCheck({"properties": {"a": {"$ref": file.as_uri()}}}, {})
    with pytest.raises(ValueError, match="outside itself"):
        ArgumentCheck({}, {"a": {"$ref": file.as_uri()}})


def test_a_costly_schema_cannot_stall_the_gateway():
    # Each step doubles the work of a full check. They are few, so that one would end, and show by refusing.
    steps = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(8)}
    properties = {"a": {"$ref": "#/$defs/d0"}, "b": {"type": "string"}}
    check = ArgumentCheck({"$defs": steps | {"d8": {"type": "null"}}, "properties": properties}, {})
    assert check.against_tool({"a": 1}) is None and check.against_tool({"b": 1})
    backtracking = {"properties": {"a": {"type": "string", "pattern": r"^(?=(a+)+\1$)"}}}
    assert ArgumentCheck(backtracking, {}).against_tool({"a": "a" * 100_000 + "!"}) is None
    assert ArgumentCheck({}, {"a": {"pattern": "^(a+)+$"}}).against_policy({"a": "a" * 100_000 + "!"})


def cured(kind, target):
    text = f"version: 1\n{grant_for('p', kind, target)}    source: x\n"
    return parse_policy(text.encode(), Path("/dshgate.yaml"), Path("/h")).plugins["p"]


def test_a_cure_is_policy_that_grants_it():
    assert cured("host", "api.example:8443").network[0].allows("api.example", 8443)
    assert cured("exec", "git").exec == ("git",)
    assert cured("skills", "").host == ("skills",)
    assert rule_for(cured("tool", "no"), "no").action == "allow"
    assert grant_for("@made-1", "exec", "git") == "dynamic:\n  exec: [git]\n"


@given(st.text(st.characters(categories=["L", "N", "P", "S"], include_characters=" "), min_size=1))
def test_a_target_cannot_add_other_keys_to_its_cure(name):
    rules = cured("read", f"/x/{name}")
    assert len(rules.files.read) == 1 and rules.model_fields_set == {"source", "files"}


@pytest.mark.parametrize("target", ["public", "PUBLIC.:443", "ｐublic", "*.example.com", "a b", "x:9876", ""])
def test_a_plugin_cannot_word_a_denial_into_a_wildcard(target):
    assert grant_for("p", "host", target) == ""
