"""The policy's text, as people write it."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.policy.document import as_json, block, inline, read_document
from dshgate.policy.models import DynamicRules, Grants, Limits, PluginRules, Policy
from dshgate.policy.parsing import MAX_POLICY_BYTES, PolicyError, parse_policy
from dshgate.policy.quantities import GIB, MIB, Rate, parse_rate, parse_size, parse_time

PATH, HOME = Path("/srv/agent/dshgate.yaml"), Path("/home/ada")


def parse(text):
    return parse_policy(text if isinstance(text, bytes) else text.encode(), PATH, HOME)


def policy_with(*lines):
    return "version: 1\nplugins:\n  p:\n    source: ./p\n" + "".join(f"    {line}\n" for line in lines)


def rules(*lines):
    return parse(policy_with(*lines)).plugins["p"]


def refusal(text):
    with pytest.raises(PolicyError) as caught:
        parse(text)
    return str(caught.value)


def test_defaults_grant_nothing():
    policy = parse(policy_with())
    plugin = policy.plugins["p"]
    assert policy.workspace == PATH.parent
    assert not (policy.remote.enabled or policy.dynamic.enabled or plugin.tools)
    assert not any((plugin.files.read, plugin.files.write, plugin.network, plugin.exec, plugin.host))
    assert (plugin.on_ask, plugin.start) == ("ask", "auto")
    assert Limits.yaml_keys() == ["memory", "timeout", "processes", "open_files", "disk", "result", "idle"]
    assert list(dict(plugin.limits).values()) == [512 * MIB, 55, 128, 1024, GIB, MIB, None]


@pytest.mark.parametrize("empty", ["", "null", "~", "[]", "{}", '""'])
def test_an_emptied_key_is_the_same_as_an_absent_one(empty):
    for key in set(PluginRules.yaml_keys()) - {"source", "config"}:
        assert rules(f"{key}: {empty}") == rules(), key
    for key in Limits.yaml_keys():
        assert rules("limits:", f"  {key}: {empty}") == rules(), key
    for key in set(Policy.yaml_keys()) - {"version"}:
        assert parse(f"version: 1\n{key}: {empty}") == parse("version: 1"), key
    assert rules("tools:", f"  t: {empty}").tools["t"].action == "deny"
    assert rules("tools:", "  t:", f"    action: {empty}").tools["t"].action == "deny"
    assert "unknown key" in refusal(policy_with(f"netwrk: {empty}"))


def test_dynamic_takes_the_grant_keys():
    assert set(DynamicRules.yaml_keys()) == {*Grants.yaml_keys(), "enabled"}


def test_one_value_stands_for_a_list():
    one = rules("exec: git", "network: a.example", "files: {read: ./d}", "host: prompt", "with: builtin:x")
    assert one == rules(
        "exec: [git]", "network: [a.example]", "files: {read: [d]}", "host: [prompt]", "with: [builtin:x]"
    )


def test_paths_are_resolved_by_spelling():
    plugin = rules('files: {read: [./a/../b, ~/c, "~", /d//e/, //f, 我的 文件]}', "exec: [git, ./bin/tool]")
    expected = ["/srv/agent/b", "/home/ada/c", "/home/ada", "/d/e", "/f", "/srv/agent/我的 文件"]
    assert list(map(str, plugin.files.read)) == expected
    assert plugin.exec == ("git", "/srv/agent/bin/tool")


def test_text_stays_text_and_config_is_typed_as_dsh_types_it():
    plugin = rules(
        "env: {A: no, B: 1.10, C: 010, D: 1:30, E: 2026-01-01, F: true, G: }",
        "listen: 127.0.0.1:80",
        "sha256: " + "1" * 64,
        'config: {a: no, b: on, c: 010, d: 1:30, e: 2026-01-01, f: true, g: "5", h: 1e3, i: ~, j: !!js x()}',
    )
    assert list(plugin.env.values()) == ["no", "1.10", "010", "1:30", "2026-01-01", "true", ""]
    assert (str(plugin.listen[0]), plugin.sha256) == ("127.0.0.1:80", "1" * 64)
    expected = ["no", "on", 10, "1:30", "2026-01-01", True, "5", 1000.0, None, {"__jsExpr": "x()"}]
    assert list(plugin.config.values()) == expected
    assert parse("version: 1\nremote: {enabled: no}").remote.enabled is False


@pytest.mark.parametrize(
    ("read", "text", "value"),
    [
        (parse_size, "512 MB", 512_000_000),
        (parse_size, "512mib", 512 * MIB),
        (parse_size, "1.5G", 3 * GIB // 2),
        (parse_size, "4096", 4096),
        (parse_time, "30", 30),
        (parse_time, "5 minutes", 300),
        (parse_time, "1h 30min", 5400),
        (parse_time, "250ms", 0.25),
        (parse_rate, "30/min", Rate(30, 60)),
        (parse_rate, "2 per hour", Rate(2, 3600)),
        (parse_rate, "5 / 10s", Rate(5, 10)),
    ],
)
def test_quantities_are_read_as_people_type_them(read, text, value):
    assert read(text) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("netwrk: [a.example]", "plugins.p.netwrk: unknown key; did you mean `network`?"),
        ("read: [./a]", "it belongs under `files`"),
        ("with_: [./a]", "did you mean `with`?"),
        ("limits: {memroy: 1GiB}", "did you mean `memory`?"),
        ("secrets: {T: {fromenv: T}}", "did you mean `from_env`?"),
        ("tools: {t: alow}", "plugins.p.tools.t: expected one of allow, deny, ask, not 'alow'; did you mean"),
        ("tools: {t: {args: {a: {maxlength: 1}}}}", "did you mean `maxLength`?"),
        ("tools: {t: {args: {a: {items: {typ: string}}}}}", "did you mean `type`?"),
        ("tools: {t: {args: {a: {maxLength: many}}}}", "not a usable JSON Schema"),
        ("tools: {t: {args: {a: {pattern: '^(?!x)'}}}}", "cannot look around"),
        ("tools: {t: {args: {a: {$ref: 'file:///nowhere.json'}}}}", "not a usable JSON Schema"),
        ("tools: {t: {rate: 30}}", "like 30/min"),
        ("tools: {*: allow}", 'in quotes, like "*"'),
        ("tools: [t]", "expected a mapping"),
        ("limits: {timeout: 1:30}", "'1:30' is not a time"),
        ("limits: {timeout: 0}", "out of range"),
        ("limits: {memory: 512}", "give a unit"),
        ("limits: {disk: '1,5GB'}", "not a size"),
        ("limits: {processes: -1}", "not a whole number"),
        ("network: [127.0.0.1]", "network[0]: a loopback grant needs its port"),
        ("files: {read: [~]}", "a bare ~"),
        ("files: {read: [$HOME/x]}", "is not expanded"),
        ("home: {../x: ./x}", "without `..`"),
        ("exec: git, curl", "list each"),
        ("env: {A=B: c}", "not a variable's name"),
        ("secrets: {T: {hosts: a.example}}", "exactly one of"),
        ("secrets: {T: {from_env: T}}", "needs `hosts`"),
        ("secrets: {T: {from_env: T, hosts: a.example, header: X, query: k}}", "not both"),
        ("config: {n: 99999999999999999999}", "put it in quotes"),
        ("config: !!python/object:os.system {}", "has no meaning here"),
        ("prefix: a.b", "not a prefix"),
        ("source: ./q", "duplicate key; the first is on line 4"),
    ],
)
def test_an_error_names_file_line_key_and_cause(line, message):
    text = refusal(policy_with(line))
    assert text.startswith(f"{PATH}:5: ") and message in text


def test_all_errors_come_at_once_in_order():
    text = refusal(policy_with("netwrk: a", "exec: a", "exec: b", "limits:", "  memory: lots") + "remot: {}")
    assert [line.split(":")[1] for line in text.splitlines()] == ["5", "7", "9", "10"]


@pytest.mark.parametrize("name", ["..", ".", "a/b", "-a", "@a", "a b", "x" * 65, "a\n"])
def test_a_plugin_name_is_one_plain_path_component(name):
    assert "a plugin's name" in refusal(f"version: 1\nplugins: {{{inline(name)}: {{source: x}}}}")
    assert list(parse("version: 1\nplugins: {笔记-2: {source: x}, 7: {source: y}}").plugins) == [
        "笔记-2",
        "7",
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "version: this key is required"),
        ("version: 2", "reads version 1"),
        ("- a", "expected a mapping"),
        ("version: 1\n---\nversion: 1", ":2: a second YAML document"),
        ("version: 1\nplugins:\n\tp: {}", ":3: not valid YAML: indent with spaces"),
        ("version:\xa01\nplugins: {}", ":1: not valid YAML: this line has a no-break"),
        ("version: 1\nworkspace：./w\nplugins: {}", ":2: not valid YAML: this line has a full-width colon"),
        ("version:1\nplugins: {}", ":1: not valid YAML: put a space"),
        ("version: 1\n# 笔记".encode("gbk"), ":2: this is not UTF-8"),
        ("version: 1\nworkspace: \x1b", ":2: YAML does not allow the character U+001B"),
        ("version: 1\na: &a [*a]", "names no earlier anchor"),
    ],
)
def test_a_file_that_is_no_policy_is_refused(data, message):
    assert message in refusal(data)


def test_a_proxy_password_is_never_repeated():
    assert "hunter2" not in refusal("version: 1\negress: {proxy: 'socks5://ada:hunter2@proxy.example'}")


def test_bom_and_crlf_change_nothing():
    text = policy_with("env: {A: 中文}", "exec:", "  - git")
    assert parse("\ufeff" + text.replace("\n", "\r\n")) == parse(text)


def test_anchors_and_merges_share_grants():
    plugins = parse("version: 1\nplugins:\n  a: &a {source: x, exec: git}\n  b: {<<: *a, source: y}").plugins
    assert (plugins["b"].source, plugins["b"].exec) == ("y", ("git",))


def test_size_aliases_and_depth_are_bounded():
    assert parse("version: 1\n#".ljust(MAX_POLICY_BYTES, "x"))
    assert "limit of 1 MiB" in refusal("version: 1\n#".ljust(MAX_POLICY_BYTES + 1, "x"))

    def doubled(times):
        lines = [f"  k{n + 1}: &k{n + 1} [*k{n}, *k{n}]" for n in range(times)]
        return policy_with("config:", "  k0: &k0 [x]", *lines)

    assert parse(doubled(8))
    assert "aliases expand" in refusal(doubled(17))
    assert "nested deeper" in refusal(policy_with("config: {a: " + "[" * 100 + "]" * 100 + "}"))
    assert "nest" in refusal("[" * 500_000)


def test_a_long_quantity_is_refused_at_once():
    assert "not a time" in refusal(policy_with("limits: {timeout: " + "1.1s" * 5000 + "!}"))


TEXT = st.text(max_size=12) | st.sampled_from(["no", "1e3", "0o7", "~", "a: b", "a #b", ".5", ".inf", "<<x"])
SCALARS = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e300, 1e300) | TEXT
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)


@given(st.dictionaries(TEXT, JSON, min_size=1, max_size=3))
def test_what_is_written_reads_back_the_same(value):
    assert as_json(read_document(block(value))[0].value) == value
    assert as_json(read_document(inline(value))[0].value) == value


@given(st.sampled_from(PluginRules.yaml_keys()), JSON)
def test_any_value_is_taken_or_refused_in_words(key, value):
    try:
        assert rules(f"{key}: {inline(value)}").source == "./p"
    except PolicyError as error:
        assert all(problem.line == 5 or problem.key == "plugins.p.source" for problem in error.problems)
