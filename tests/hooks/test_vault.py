import json

from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.runtime.vault import learn_aliases, mask

SECRETS = st.text('abcdef\n"\\.*密', min_size=4, max_size=12)


def test_values_are_learnt_at_any_depth():
    before = {"command": "curl -u @{user}:@{pass} x", "more": [{"k": "@{key}"}, "@{unknown}", 3]}
    after = {"command": "curl -u ann:p:w x", "more": [{"k": "k-1"}, "@{unknown}", 3]}
    assert learn_aliases(before, after) == {"@{user}": "ann", "@{pass}": "p:w", "@{key}": "k-1"}


def test_a_value_known_from_one_string_settles_another():
    vault = learn_aliases(["@{a} @{b}", "@{a}"], ["two words other", "two words"])
    assert vault == {"@{a}": "two words", "@{b}": "other"}


def test_a_string_that_was_also_edited_is_hidden_whole():
    after = {"command": "sudo login hunter2"}
    assert "hunter2" not in json.dumps(mask(after, learn_aliases({"command": "login @{a}"}, after)))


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
    masked = mask(after, learn_aliases(before, after))
    assert not any(secret in masked for secret, _ in parts)
