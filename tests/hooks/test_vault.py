import json

from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.runtime.vault import PIECE, keeps_references, learn_aliases, mask

SECRETS = st.text('abcdef\n"\\.*密', min_size=4, max_size=12)


def test_values_are_learnt_at_any_depth():
    before = {"command": "curl -u @{user}:@{pass} x", "more": [{"k": "@{key}"}, "@{unknown}", 3]}
    after = {"command": "curl -u ann:pw x", "more": [{"k": "k-1"}, "@{unknown}", 3]}
    assert learn_aliases(before, after) == {"@{user}": "ann", "@{pass}": "pw", "@{key}": "k-1"}


def test_a_value_known_from_one_string_settles_another():
    vault = learn_aliases(["@{a} @{b}", "@{a}"], ["two words other", "two words"])
    assert vault == {"@{a}": "two words", "@{b}": "other"}


def test_values_of_unknown_bounds_are_hidden_in_every_part():
    vault = learn_aliases("login @{a} @{b} now", "login correct horse battery now")
    assert mask("ran login correct horse battery now", vault) == "ran login @{a} @{b} now"
    assert mask("<correct horse>, <battery>, <horse>", vault) == "<***>, <***>, <***>"


def test_a_string_that_was_also_edited_is_hidden_whole():
    after = {"command": "sudo login hunter2"}
    vault = learn_aliases({"command": "login @{a}"}, after)
    assert "hunter2" not in json.dumps(mask([after, "got hunter2"], vault))


def test_an_edit_without_an_alias_teaches_nothing():
    assert learn_aliases({"command": "ls"}, {"command": "ls -l"}) == {}


def test_masking_covers_keys_and_json_and_can_be_repeated():
    vault = {"@{sec_1}": 'a"b\nc', "@{sec_2}": "sec"}
    masked = mask({'a"b\nc': [json.dumps('a"b\nc'), "sec", 1]}, vault)
    assert masked == {"@{sec_1}": ['"@{sec_1}"', "@{sec_2}", 1]}
    assert mask(masked, vault) == masked


@given(st.lists(st.tuples(SECRETS, st.sampled_from(["", " ", "a", " AND "])), min_size=1, max_size=4))
def test_no_filled_value_is_left_in_the_masked_arguments(parts):
    before = "".join(f"@{{S{index}}}{gap}" for index, (_, gap) in enumerate(parts))
    after = "".join(secret + gap for secret, gap in parts)
    vault = learn_aliases(before, after)
    assert not any(secret in mask(after, vault) for secret, _ in parts)
    for secret, _ in parts:
        alone = mask(secret, vault)
        assert not any(secret[at : at + PIECE] in alone.replace("***", "|") for at in range(len(secret) - 2))


@given(st.lists(st.tuples(st.sampled_from(["key=@{a}", "@{sec_b}", "plain", "@{"]), st.booleans())))
def test_a_rewrite_may_drop_references_but_not_add_one(choices):
    original, vault = " ".join(word for word, _ in choices), {"@{a}": "value"}
    assert keeps_references(original, "\n".join(word for word, kept in choices if kept) + " stash@{0}", vault)
    assert not any(keeps_references(original, f"{original} {new}", vault) for new in ("@{a}", "@{sec_b}"))
