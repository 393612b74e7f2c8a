"""What `dshgate bundle` makes, and how it fares under HA's stock systemd unit."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from dshgate.gateway.hosts.hologram.unit import Need, drop_in, unmet
from tests.hologram.kernel import unit
from tests.hologram.support import ECHO, bundle, installed, running
from tests.support.site import Site

SKILL = "ctx.skills.register({name: %s, description: 'How to deploy.', content: %s, source: 'runtime'})"


def manifest(hmap):
    with zipfile.ZipFile(hmap) as archive:
        return json.loads(archive.read("plugin.json"))


def test_the_bundle_asks_for_the_least_capabilities_and_is_reproducible(site):
    plugin = site.plugin("p", ECHO)
    site.deploy({"p": plugin})
    first = bundle(site).read_bytes()
    assert manifest(bundle(site))["capabilities"] == ["core", "plugin_mgr"]
    assert (
        site.run("bundle", "-o", site.root / "新 name.hmap", status=0).stdout == f"{site.root}/新 name.hmap\n"
    )
    assert (site.root / "新 name.hmap").read_bytes() == first
    assert "no folder" in site.run("bundle", "-o", "missing/x.hmap", status=2).stderr
    site.write_policy({"p": plugin | {"hooks": {"tools": ["files_*"]}}})
    assert manifest(bundle(site))["capabilities"] == ["core", "plugin_mgr", "settings_cross"]
    last = bundle(site).read_bytes()
    site.policy.write_text("plugins: [")
    site.run("bundle", status=2)
    assert (site.folder / "dshplgadapter_bundle.hmap").read_bytes() == last


def test_skill_handoff_to_skillmgr(site):
    def teacher(name, **keys):
        return site.plugin(name, SKILL % ("'deploy'", f"'Steps from {name}.'"), inject=["skills"], **keys)

    text = "---\nname: deploy\ndescription: How to deploy.\n---\nSteps from packaged.\n"
    packaged = site.package("packaged", {"SKILL.md": text, "main.js": "never run"})
    (site.folder / packaged / "package.json").unlink()
    plugins = {"one": teacher("one", host=["skills"]), "two": teacher("two", host=["skills"])}
    plugins |= {"ungranted": teacher("ungranted"), "packaged": {"source": packaged, "host": ["skills"]}}
    site.deploy(plugins)
    (theirs := site.root / "hologram/skills/deploy").mkdir(parents=True)
    (theirs / "SKILL.md").write_text("The deployer's own.")
    with running(site) as ha:
        handed = {skill["author"]: skill for skill in ha.skills.values() if "author" in skill}
        assert handed.keys() == {"dshgate", "one", "two", "packaged"}
        for name in ("one", "two", "packaged"):
            assert f"Steps from {name}." in handed[name]["text"]
            assert handed[name]["description"] == "How to deploy."
        assert "Do not work round a denial" in handed["dshgate"]["text"]
        assert {path.name for path in ha.folder.glob("skill/*/*")} == {"SKILL.md", "skill.json"}

        site.deploy(plugins | {"later": teacher("later", host=["skills"])})
        ha.reload()
        assert "(from later)" in ha.invoke("dshgate_skill", {})


def test_under_the_stock_unit_the_printed_drop_in_cures_each_hidden_path(tmp_path):
    site = Site(tmp_path / "it's 100% 站")
    (site.home / "notes").mkdir()
    (site.home / "notes/a.txt").write_text("from the home")
    body = "tool('copy', a => { fs.copyFileSync(a.from, a.to); return 'copied' })"
    site.deploy({"p": site.plugin("p", body, files={"read": ["~/notes"], "write": ["./workspace"]})})
    printed = site.run("bundle", status=0).stderr
    for path in (site.folder, site.state.root, site.home / "notes", site.workspace):
        assert f"  {path} is hidden" in printed
    cure = printed[printed.index("[Service]") :]
    without_site = "\n".join(line for line in cure.splitlines() if "站" not in line)

    def under(text):
        return [sys.executable, "-I", unit.__file__, str(site.root / "hologram"), text]

    with installed(site, wrapper=under(without_site)) as ha:
        ha.start()
        assert list(ha.tools) == ["dshgate_status"]
        assert "systemd unit may be hiding it" in ha.invoke("dshgate_status", {})
        ha.stop()
        for text in (cure, cure + "\nLimitNPROC=256"):
            ha.wrapper = under(text)
            ha.start()
            paths = {"from": str(site.home / "notes/a.txt"), "to": str(site.workspace / "b.txt")}
            assert ha.invoke("dsh_copy", paths) == "copied"
            assert (site.workspace / "b.txt").read_text() == "from the home"
            ha.stop()


@pytest.mark.parametrize(
    ("needs", "processes", "lines"),
    [
        ([("/opt/dshgate", False), ("/var/lib/hologram/state", True), ("/homeless", False)], 256, []),
        ([("/srv/out", True), ("/srv/out/deep", True)], 0, ["ReadWritePaths=-/srv/out"]),
        ([("/tmp/a", False), ("/tmp/a", True), ("/tmp/a/b", False)], 0, ["BindPaths=-/tmp/a"]),
        (
            [("/root/p", False), ("/root/p/w", True)],
            384,
            ["ProtectHome=tmpfs", "BindReadOnlyPaths=-/root/p", "BindPaths=-/root/p/w", "LimitNPROC=640"],
        ),
        ([('/srv/a "b" 5%\nUser=x', True)], 0, [r'ReadWritePaths="-/srv/a \"b\" 5%%\nUser=x"']),
    ],
)
def test_the_drop_in_opens_no_more_than_is_needed(needs, processes, lines):
    found = unmet(Need(Path(path), "a test", write) for path, write in needs)
    assert drop_in(found, processes).splitlines() == (["[Service]", *lines] if lines else [])
