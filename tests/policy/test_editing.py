"""An edit changes what it means to, and no other byte."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dshgate.policy.editing import EditError, PolicyText

P = ("plugins", "p")


def extended(text, keys, additions):
    policy = PolicyText(text.encode())
    policy.extend(keys, additions)
    return bytes(policy).decode()


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("exec: [ ls ]  # 为何\n", "exec: [ ls, git ]  # 为何\n"),
        ("exec: ls  # why\n", "exec: [ls, git]  # why\n"),
        ("exec:  # none\n", "exec: [git]  # none\n"),
        ("exec: []", "exec: [git]"),
        ("exec: [git]\n", "exec: [git]\n"),
        ("exec:\n    - ls # why\n\n# end\n", "exec:\n    - ls # why\n    - git\n\n# end\n"),
        ("exec:\n       -   ls", "exec:\n       -   ls\n       - git"),
        (
            "env:\n      A: |\n        😀\n\n# end\n",
            "env:\n      A: |\n        😀\n    exec: [git]\n\n# end\n",
        ),
        ("env:\n      A: b\n      # C: d\n", "env:\n      A: b\n      # C: d\n    exec: [git]\n"),
    ],
)
def test_a_grant_is_added_in_the_style_that_is_there(before, after, bom, newline):
    def whole(end):
        return f"{bom}# 😀\nplugins:\n  p:\n    {end}".replace("\n", newline)

    assert extended(whole(before), P, {"exec": ["git"]}) == whole(after)


@pytest.mark.parametrize("empty", ["", " {}", " ~", " []"])
def test_the_first_plugin_goes_under_an_emptied_key(empty):
    after = extended(f"plugins:{empty} # mine\nversion: 1\n", P, {"source": "./p"})
    assert after == "plugins: # mine\n  p:\n    source: ./p\nversion: 1\n"


def test_dropping_keeps_the_neighbours_comments():
    policy = PolicyText(
        b"plugins:\n  # about p\n  p:\n    source: x # gone\n\n  # about q\n  q: {source: y}\n"
    )
    policy.drop(P)
    assert bytes(policy) == b"plugins:\n  # about p\n\n  # about q\n  q: {source: y}\n"


def test_a_grant_never_spreads_through_an_anchor():
    text = "plugins:\n  p: {source: x, exec: &e [ls]}\n  q: {source: y, exec: *e}\n"
    with pytest.raises(EditError, match="anchor"):
        extended(text, P, {"exec": ["git"]})
    assert extended(text, ("plugins", "q"), {"exec": ["git"]}) == text.replace("*e", "[ls, git]")


def test_a_merged_grant_is_kept_when_it_is_added_to():
    text = "plugins:\n  a: &a\n    files: {read: [./x]}\n  p:\n    <<: *a\n"
    plugins = yaml.safe_load(extended(text, P, {"files": {"write": ["./y"]}}))["plugins"]
    assert plugins == {"a": {"files": {"read": ["./x"]}}, "p": {"files": {"read": ["./x"], "write": ["./y"]}}}


ENTRY = st.fixed_dictionaries(
    {"source": st.just("./x")},
    optional={"files": st.none() | st.fixed_dictionaries({"read": st.lists(st.sampled_from(["a", "b c"]))})},
)


@given(
    st.dictionaries(st.sampled_from("opq"), ENTRY, min_size=1),
    st.sampled_from([True, False, None]),
    st.integers(2, 5),
    st.sampled_from([20, 200]),
)
def test_every_layout_takes_every_edit(plugins, flow, indent, width):
    text = yaml.safe_dump(
        {"plugins": plugins, "version": 1}, default_flow_style=flow, indent=indent, width=width
    )
    for name, entry in plugins.items():
        policy = PolicyText(text.encode())
        policy.extend(("plugins", name), {"files": {"read": ["new"]}})
        policy.put(("plugins", "z"), {"source": "./z"})
        read = [*(entry.get("files") or {}).get("read", []), "new"]
        expected = plugins | {name: entry | {"files": {"read": read}}, "z": {"source": "./z"}}
        assert yaml.safe_load(bytes(policy))["plugins"] == expected
        policy.drop(("plugins", name))
        del expected[name]
        assert yaml.safe_load(bytes(policy)) == {"plugins": expected, "version": 1}
