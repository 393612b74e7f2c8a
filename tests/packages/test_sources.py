import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dshgate.gateway.errors import BadUsage, LaunchFailed, Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.sources import default_name
from dshgate.gateway.trust.lock import PinnedPackage
from dshgate.policy.values import plugin_name
from tests.packages.making import (
    contents,
    leftovers,
    manifest,
    npm,
    required,
    stored,
    take,
    tarball,
    write,
    zipped,
)
from tests.support.site import REPOSITORY

FILES = {"package.json": manifest("p"), "index.js": "", "bin/run": "#!/bin/sh\n", "文 档/a b.md": "é\r\n"}


def module(folder, name, version="1.0.0", needs=(), **fields):
    """A CommonJS package that exports its identity and what it got for each dependency."""
    code = "".join(f"exports[{json.dumps(need)}] = require({json.dumps(need)});" for need in needs)
    fields = {"dependencies": dict.fromkeys(needs, "*")} | fields
    return {
        f"{folder}/package.json": manifest(name, version, **fields),
        f"{folder}/index.js": f"exports.id = '{name}@{version}';{code}",
    }


def test_hash_is_the_same_for_every_kind_of_source_and_umask(site):
    folder = write(site.folder / "my plugin", FILES)
    (folder / "bin/run").chmod(0o700)
    (folder / "empty").mkdir()
    npm(site, "pack", "--pack-destination", site.folder, cwd=folder)
    subprocess.run(["tar", "czf", "../plain.tar.gz", "."], cwd=folder, check=True)
    sources = ["./my plugin", f"file:{folder}", "./p-1.0.0.tgz", "plain.tar.gz", zipped(*FILES.items())]
    hashes = set()
    for source, umask in zip(sources, (0, 0o077, 0o022, 0o027, 0o007), strict=True):
        previous = os.umask(umask)
        try:
            hashes.add(take(site, source).sha256)
        finally:
            os.umask(previous)
    recipe = "find . -type f -printf '%P\\0' | LC_ALL=C sort -z | xargs -0 sha256sum -- | sha256sum"
    assert hashes == {subprocess.check_output(recipe, shell=True, cwd=folder, text=True).split()[0]}


def test_npm_tarball_unpacks_as_npm_installs_it(site):
    files = module(".", "@s/p", needs=["d"], bundleDependencies=["d"]) | module("node_modules/d", "d")
    files |= {
        f"{'long-folder/' * 12}{'长' * 60}.js": "x",
        "dist/node_modules/v/i.js": "v",
        "dist/node_modules/.modules.yaml": "",
        ".github/a.yml": "",
    }
    npm(site, "pack", "--pack-destination", site.folder, cwd=write(site.folder / "p", files))
    project = write(site.root / "project", {"package.json": "{}"})
    npm(site, "install", "--ignore-scripts", "--no-audit", site.folder / "s-p-1.0.0.tgz", cwd=project)
    assert contents(stored(site, "./s-p-1.0.0.tgz")) == contents(project / "node_modules/@s/p")


def test_clutter_and_development_dependencies_stay_out(site):
    files = module(".", "p", devDependencies={"tool": "*"})
    clutter = (".git/HEAD", "lib/.DS_Store", ".env", ".npmrc", "pnpm-lock.yaml", "dshgate.lock", "ui/.git")
    clutter += ("node_modules/tool/index.js", "ui/node_modules/.bin/vite", "ui/node_modules/vite/index.js")
    write(site.folder / "p", files | dict.fromkeys(clutter, "x"))
    assert set(contents(stored(site, "./p"))) == {"package.json", "index.js"}


def pnpm_layout():
    def real(name, version):
        return f"p/node_modules/.pnpm/{name}@{version}/node_modules/{name}"

    files = module("p", "p", needs=["a", "c"]) | module(real("a", 1), "a", needs=["c"])
    files |= module(real("c", 1), "c") | module(real("c", 2), "c", "2.0.0")
    return files | {
        "p/node_modules/a": Path(".pnpm/a@1/node_modules/a"),
        "p/node_modules/c": Path(".pnpm/c@1/node_modules/c"),
        "p/node_modules/.pnpm/a@1/node_modules/c": Path("../../c@2/node_modules/c"),
    }


def test_hash_is_the_same_however_the_dependencies_were_installed(site):
    nested = module("p", "p", needs=["a", "c"]) | module("p/node_modules/a", "a", needs=["c"])
    nested |= module("p/node_modules/c", "c") | module("p/node_modules/a/node_modules/c", "c", "2.0.0")
    hoisted = module("node_modules/p", "p", needs=["a", "c"]) | module("node_modules/a", "a", needs=["c"])
    hoisted |= module("node_modules/p/node_modules/c", "c") | module("node_modules/c", "c", "2.0.0")
    hoisted |= module("node_modules/unrelated", "unrelated")
    roots = {
        stored(site, write(site.root / "nested", nested) / "p"),
        stored(site, write(site.root / "hoisted", hoisted) / "node_modules/p"),
        stored(site, write(site.root / "pnpm", pnpm_layout()) / "p"),
        stored(site, tarball(pnpm_layout(), top="")),
    }
    (root,) = roots
    assert required(root) == {
        "id": "p@1.0.0",
        "a": {"id": "a@1.0.0", "c": {"id": "c@2.0.0"}},
        "c": {"id": "c@1.0.0"},
    }


def test_two_builds_of_one_version_stay_apart(site):
    files = module("p", "p", needs=["a", "c"]) | module("p/node_modules/a", "a", needs=["c"])
    files |= module("p/node_modules/c", "c") | module("p/node_modules/a/node_modules/c", "c")
    write(site.folder, files | {"p/node_modules/a/node_modules/c/index.js": "exports.id = 'patched'"})
    assert required(stored(site, "./p"))["a"]["c"] == {"id": "patched"}


def test_pnpm_workspace_sibling_is_taken(site):
    files = module("packages/p", "p", needs=["d"]) | module("packages/d", "d")
    write(site.folder, files | {"packages/p/node_modules/d": Path("../../d"), "pnpm-workspace.yaml": ""})
    assert required(stored(site, "./packages/p"))["d"] == {"id": "d@1.0.0"}


def resolved(folder, name):
    """Node's search, in a few lines that share nothing with the product."""
    places = (parent / "node_modules" / name for parent in (folder, *folder.parents))
    return next(place for place in places if place.exists()).resolve()


def edges(root):
    found, pending, seen = set(), [root], set()
    while pending:
        if (folder := pending.pop()) not in seen:
            seen.add(folder)
            for name in json.loads((folder / "package.json").read_text())["dependencies"]:
                pending.append(resolved(folder, name))
                found.add(((folder / "index.js").read_text(), (pending[-1] / "index.js").read_text()))
    return found


NEEDS = st.dictionaries(st.sampled_from("abcd"), st.sampled_from("12"), max_size=3)


@settings(max_examples=40)
@given(st.fixed_dictionaries({name + version: NEEDS for name in "abcd" for version in "12"}))
def test_every_package_gets_the_versions_it_had_in_any_graph(site, graph):
    shutil.rmtree(site.folder)
    for key, needs in graph.items():
        holder = f"node_modules/.pnpm/{key}/node_modules"
        needs = {name: version for name, version in needs.items() if name != key[0]}
        links = {
            f"{holder}/{name}": Path(f"../../{name}{v}/node_modules/{name}") for name, v in needs.items()
        }
        write(site.folder, module(f"{holder}/{key[0]}", key[0], key[1], needs) | links)
    source = site.folder / "node_modules/.pnpm/a1/node_modules/a"
    try:
        assert edges(stored(site, source)) == edges(source)
    except Refused as error:
        assert "conflict in a cycle" in str(error)
        assert len({code[14] for code, _ in edges(source)}) < len({code for code, _ in edges(source)})


def test_cycle_is_stored_once(site):
    files = module("p", "p", needs=["a"]) | module("p/node_modules/a", "a", needs=["b"])
    write(site.folder, files | module("p/node_modules/b", "b", needs=["a"]))
    assert len(contents(stored(site, "./p"))) == 6


def test_framework_comes_from_the_sidecar_and_other_peers_if_installed(site):
    peers = dict.fromkeys(["@deepseek-ai/dsh-tools", "react", "peer", "absent-peer", "optional-peer"], "*")
    files = module(
        "p",
        "p",
        dependencies={"@deepseek-ai/schemastery": "*", "zod": "*"},
        peerDependencies=peers,
        peerDependenciesMeta={"optional-peer": {"optional": True}},
        optionalDependencies={"optional": "*", "absent": "*"},
    )
    for name in ("@deepseek-ai/dsh-tools", "react", "peer", "optional-peer", "optional", "zod"):
        files |= module(f"p/node_modules/{name}", name)
    write(site.folder, files)
    assert sorted(os.listdir(stored(site, "./p") / "node_modules")) == ["optional", "peer", "zod"]


def test_real_package_brings_its_hoisted_dependencies(site):
    root = stored(site, REPOSITORY / "tests/npm/firstparty/node_modules/@deepseek-ai/dsh-tool-fs")
    assert os.listdir(root / "node_modules") == ["diff"]


def test_missing_dependency_is_named_with_who_needs_it(site):
    write(site.folder, module("p", "p", needs=["a"]) | module("p/node_modules/a", "a", needs=["gone"]))
    with pytest.raises(LaunchFailed, match=r"a@1.0.0 depends on gone .* not installed.*npm install"):
        take(site, "./p")
    assert leftovers(site) == []


def test_archive_takes_no_dependency_from_the_disk(site):
    write(site.root, module("node_modules/d", "d"))
    with pytest.raises(LaunchFailed, match="depends on d"):
        take(site, tarball({"package.json": manifest("p", dependencies={"d": "*"})}))


@pytest.mark.parametrize("entry", [{"main": "lib/index"}, {"exports": {".": {"import": "./lib/index.js"}}}])
def test_package_that_was_never_built_is_refused_as_such(site, entry):
    write(site.folder / "p", {"package.json": manifest("p", scripts={"build": "tsc"}, **entry)})
    with pytest.raises(Refused, match="never built"):
        take(site, "./p")
    write(site.folder / "p", {"lib/index.js": ""})
    assert take(site, "./p").name == "p"


def test_package_that_exports_only_subpaths_is_built(site):
    fields = {"exports": {"./plugin": "./lib/plugin.js"}, "scripts": {"build": "tsc"}}
    assert take(site, tarball({"package.json": manifest("p", **fields), "lib/plugin.js": ""})).name == "p"


@pytest.mark.parametrize(
    ("files", "error", "cause"),
    [
        ({}, BadUsage, "not a folder or an archive"),
        ({"a": ""}, LaunchFailed, "no package.json and no SKILL.md"),
        ({"package.json": "{"}, LaunchFailed, "package.json is not valid JSON"),
        ({"package.json": "[" * 100_000}, LaunchFailed, "not valid JSON"),
        ({"package.json": "[]"}, LaunchFailed, "not a JSON object"),
        ({"package.json": " " * (5 << 20)}, Refused, "4 MiB"),
        ({"package.json": "{}", "a": "", "A": ""}, Refused, "one file"),
    ],
    ids=range(7),
)
def test_bad_folder_is_named(site, files, error, cause):
    write(site.folder / "p", files)
    with pytest.raises(error, match=cause):
        take(site, "./p")


def test_pipe_and_oversized_folder_are_refused_before_any_copy(site):
    folder = write(site.folder / "p", {"package.json": "{}", "big": ""})
    os.truncate(folder / "big", limits.MAX_BYTES)
    with pytest.raises(Refused, match="2 GiB"):
        take(site, "./p")
    (folder / "big").unlink()
    os.mkfifo(folder / "pipe")
    with pytest.raises(Refused, match="pipe"):
        take(site, "./p")


def test_bom_odd_fields_and_a_bare_skill_are_taken(site):
    write(site.folder, {"p/package.json": '\ufeff{"name": 5, "dependencies": []}', "tidy/SKILL.md": "# Tidy"})
    assert [take(site, source).name for source in ("./p", "./tidy/")] == ["p", "tidy"]


def test_sha256_of_a_local_archive_is_checked(site):
    archive = tarball(FILES)
    sha256 = hashlib.sha256(archive).hexdigest()
    with pytest.raises(Refused, match=f"{sha256}.*{'0' * 64}.*compressed again"):
        take(site, archive, sha256="0" * 64)
    assert take(site, archive, sha256=sha256).name == "p"


def test_builtin_needs_no_store_entry(site):
    package = take(site, "builtin:dsh-tool-web")
    assert (package.name, package.sha256, leftovers(site)) == ("dsh-tool-web", "", [])
    with pytest.raises(BadUsage, match="dsh-tool-web"):
        take(site, "builtin:../web")
    with pytest.raises(BadUsage, match="takes no sha256"):
        take(site, "builtin:dsh-tool-web", sha256="0" * 64)


@given(st.text())
def test_default_name_is_always_a_plugin_name(name):
    assert plugin_name(default_name(PinnedPackage(source="", name=name, version="", sha256="")))
