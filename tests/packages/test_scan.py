import json
import os
import subprocess
from pathlib import Path

import pytest

from dshgate.gateway.errors import BadUsage
from dshgate.sandbox_node.sidecar import NODE
from tests.packages.making import contents, leftovers, manifest, npm, take, write
from tests.support.site import PLUGIN, REPOSITORY

PROGRAMS = REPOSITORY / "tests/npm/dsh/node_modules/.bin"
SKILL = "---\nname: tidy\ndescription: Tidies up.\n---\nPut things away.\n"


def bundle(name, body, dsh=(), **fields):
    row = {"id": f"{name.rpartition('/')[2]}-row", "name": name, "config": {"greeting": "hello"}}
    return {
        "package.json": manifest(
            name, type="module", main="index.js", dsh={"bundle": {"patch": "./p.yml"}, **dict(dsh)}, **fields
        ),
        "p.yml": json.dumps([{"insert": [row]}]),
        "index.js": PLUGIN.format(inject="['tools']", body=body),
    }


def library(name, code):
    return {"package.json": manifest(name), "index.js": code}


def dsh(site, *args):
    path = f"{Path(NODE).parent}:{PROGRAMS}:{os.environ['PATH']}"
    environment = site.environment(PATH=path, npm_config_offline="true")
    done = subprocess.run(
        [PROGRAMS / "dsh", *args], cwd=site.folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def profile(site, packages, name="web", patch="[]"):
    """A profile laid out by hand, in which every package is a dependency."""
    folder = site.home / ".dsh/profiles" / name
    for package, files in packages.items():
        write(folder / "node_modules" / package, files)
    project = manifest(name, dependencies=dict.fromkeys(packages, "*"))
    return write(folder, {"package.json": project, "cordis.patch.yml": patch})


def scan(site, *args, **options):
    return {
        row["name"]: row
        for row in json.loads(site.run("scan", "--json", *args, **options).stdout)["packages"]
    }


def test_discovers_dsh_plugin(site):
    plugins = site.folder / "plugins"
    write(plugins / "pad", library("pad", "module.exports = text => `[${text}]`"))
    greet = "tool('greet', () => require('pad')(config.greeting))"
    about = {"compatibility": {"dsh": ">=0.1.0-rc.8"}, "client": {"platform": "web"}}
    write(
        plugins / "greeter", bundle("@me/greeter", greet, about, dependencies={"pad": f"file:{plugins}/pad"})
    )
    write(plugins / "copied", bundle("copied", "tool('copy', () => 1)"))
    write(plugins / "linked", bundle("linked", "ctx.tools.guard(() => undefined)"))
    write(plugins / "tidy", {"package.json": manifest("tidy"), "SKILL.md": SKILL})
    write(plugins / "plain", library("plain", "exports.answer = 42"))
    npm(site, "pack", cwd=plugins / "greeter")
    specs = [f"{plugins}/greeter/me-greeter-1.0.0.tgz", f"link:{plugins}/linked"]
    specs += [f"file:{plugins}/{name}" for name in ("copied", "tidy", "plain")]
    dsh(site, "plugin", "--profile", "work", "add", *specs)
    dsh(site, "--profile", "work", "--dump-config")  # links all of dsh's own packages in
    folder = site.home / ".dsh/profiles/work"
    assert (folder / "node_modules/pad").is_dir() and (folder / "node_modules/linked").is_symlink()
    write(folder, {"cordis.patch.yml": "- id: greeter-row\n  config: {greeting: !!js \"'h' + 'i'\"}\n"})

    found = scan(site, status=0)
    assert {name: (row["source"], row["kind"], row["tools"]) for name, row in found.items()} == {
        "@me/greeter": ("profile:work/@me/greeter", "plugin", ["greet"]),
        "copied": ("profile:work/copied", "plugin", ["copy"]),
        "linked": ("profile:work/linked", "plugin", []),
        "tidy": ("profile:work/tidy", "skill", []),
    }
    assert leftovers(site) == []
    shown = site.run("scan", "--profile", "work", status=0)
    for text in ("tools: greet", "hooks: guard", "skills: tidy", ">=0.1.0-rc.8", "client half"):
        assert text in shown.stdout
    assert "[5/5]" in shown.stderr

    site.write_policy({})
    site.run("add", found["@me/greeter"]["source"], status=0)
    assert site.call("greet")["text"] == "[hi]"


def test_plugin_load_failure_does_not_abort_scan(site):
    folder = profile(
        site,
        {
            "a-throws": bundle("a-throws", "throw new Error('no \\x1b[2J luck')"),
            "b-exits": bundle("b-exits", "process.exit(7)"),
            "c-syntax": bundle("c-syntax", "}{("),
            "d-manifest": {"package.json": "{"},
            "e-dependency": bundle("e-dependency", "", dependencies={"gone": "*"}),
            "f-link": bundle("f-link", "") | {"key": site.home},
            "g-empty": bundle("g-empty", "") | {"index.js": "export const answer = 42"},
            "z-good": bundle("z-good", "tool('fine', () => 1)"),
        },
    )
    write(folder, {"node_modules/h-moved": site.root / "moved"})
    profile(site, {}, name="unreadable", patch="- {")
    found = scan(site, status=4)
    assert found.pop("z-good")["tools"] == ["fine"]
    causes = {"a-throws": "luck", "b-exits": "7", "c-syntax": "c-syntax", "d-manifest": "not valid JSON"}
    causes |= {"e-dependency": "depends on gone", "f-link": "link", "g-empty": "apply", "h-moved": "is gone"}
    causes |= {"unreadable": "cordis.patch.yml:"}
    assert set(found) == set(causes)
    for name, cause in causes.items():
        assert found[name]["kind"] == "broken" and cause in found[name]["reason"], found[name]
    assert "\x1b" not in site.run("scan").stdout


def test_hanging_plugins_cost_only_their_rows_and_hang_side_by_side(site):
    hangs = {"a": "for (;;);", "b": "setInterval(() => {}, 99); await new Promise(() => {})"}
    profile(
        site, {name: bundle(name, body) for name, body in (hangs | {"c": "tool('fine', () => 1)"}).items()}
    )
    done = site.run("scan", "--json", "--timeout", "5s", status=4)
    assert [row["kind"] for row in json.loads(done.stdout)["packages"]] == ["broken", "broken", "plugin"]
    assert "[1/3] profile:web/c" in done.stderr


def test_scanned_code_and_expressions_reach_nothing(site):
    secret = write(site.home, {"secret": "x"}) / "secret"
    attempt = f"try {{ process.getBuiltinModule('fs').writeFileSync('{site.home}/ran', '') }} catch {{}}"
    body = f"{attempt}; tool(`sees_${{fs.existsSync('{secret}')}}_${{config.sum}}`, () => 1)"
    patch = f"- id: p-row\n  config:\n    sum: !!js >-\n      (() => {{ {attempt}; return 1 + 2 }})()\n"
    profile(site, {"p": bundle("p", body)}, patch=patch)
    before = contents(site.home)
    assert scan(site, status=0)["p"]["tools"] == ["sees_false_3"]
    assert contents(site.home) == before


def test_loading_decides_what_is_a_plugin(site):
    disguised = library("disguised", "") | {"index.js": "module.exports = require('./hidden.mjs')"}
    disguised["hidden.mjs"] = bundle("x", "tool('found', () => 1)")["index.js"]
    mentions = library("mentions", "// exports.apply = ctx => ctx.tools.register()\nexports.x = 1")
    profile(
        site,
        {
            "disguised": disguised,
            "mentions": mentions,
            "function": library("function", "module.exports = () => {}"),
        },
    )
    write(site.home, {".dsh/skills/tidy/SKILL.md": SKILL})
    assert {name: row["kind"] for name, row in scan(site, status=0).items()} == {
        "disguised": "plugin",
        "tidy": "skill",
    }


def test_dsh_home_and_profile_are_chosen(site):
    assert scan(site, status=0) == {}
    for name in ("one", "two"):
        profile(site, {name: bundle(name, "")}, name=name)
    (site.home / ".dsh").rename(site.root / "别处 dsh")
    env = {"DSH_HOME": str(site.root / "别处 dsh")}
    assert list(scan(site, "--profile", "two", env=env)) == ["two"]
    failed = site.run("scan", "--json", "--profile", "three", env=env, status=2)
    assert json.loads(failed.stdout)["packages"] == [] and "one, two" in failed.stderr


def test_users_layers_are_carried_as_data(site):
    patch = """\ufeff
- {id: p-row, config: {replaced: true}}
- {id: p-row, config: {on: yes, day: 2026-01-01, n: 010, home: !!js dshHomePath('x')}}
- {id: p-row, name: another, config: {passed: over}}
- {id: approval, disabled: true}
- insert: [{id: mine, name: bare, config: {n: 1}}]
"""
    profile(site, {"p": bundle("p", ""), "bare": library("bare", "")}, patch=patch)
    write(site.home, {".dsh/cordis.patch.yml": "[{id: p-row, disabled: false}, {id: mine, config: {n: 2}}]"})
    config = {"on": "yes", "day": "2026-01-01", "n": 10, "home": {"__jsExpr": "dshHomePath('x')"}}
    assert take(site, "profile:web/p").origin == {"rows": {"p-row": {"config": config, "disabled": False}}}
    assert take(site, "profile:web/bare").origin == {"config": {"n": 2}}


@pytest.mark.parametrize(
    ("source", "cause"), [("web", "names no package"), ("web/x", "not installed"), ("x/p", "no profile")]
)
def test_bad_profile_source_is_named(site, source, cause):
    profile(site, {})
    with pytest.raises(BadUsage, match=cause):
        take(site, f"profile:{source}")
