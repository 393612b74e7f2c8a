"""The commands that the manual shows, run in order through a shell, as a reader would type them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hooks.plugins import hooking, rewriting
from tests.packages.test_scan import bundle, profile
from tests.support.site import REPOSITORY

PAGES = {path.name: path.read_text() for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]}


def commands(page):
    blocks = re.findall(r"^```(?:sh|console)\n(.*?)^```", PAGES[page], re.M | re.S)
    return re.findall(r"^(?:\$ )?((?:dshgate|export|cd|sudo) .*)", "".join(blocks), re.M)


def follow(site, page, instead=()):
    """What the page's commands print. `instead` replaces the paths and ids that are the reader's own."""
    script = []
    for line in commands(page):
        for shown, own in dict(instead).items():
            line = line.replace(shown, str(own))
        status = 1 if re.search(r"# (exits|退出码) 1", line) else 0
        script += [line, f"[ $? = {status} ] || exit 9"]
    environment = site.environment()
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    done = subprocess.run(
        ["sh", "-vc", "\n".join(script)],
        cwd=site.folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,  # no terminal, so a passphrase is read from stdin
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_page_with_commands_is_followed_here():
    source = Path(__file__).read_text()
    assert [page for page in PAGES if commands(page) and f'"{page}"' not in source] == []


@pytest.mark.parametrize("page", ["README.md", "README.zh.md", "commands.md"])
def test_from_nothing_to_a_least_policy(site, page):
    assert "1: Hello from the workspace." in follow(site, page)
    assert "read: [./workspace/hello.txt]" in site.policy.read_text()


def test_the_bundle_for_hologram(site):
    follow(site, "hologram.md", {"/var/lib/hologram": site.root})
    assert (site.root / "dshgate/dshplgadapter_bundle.hmap").is_file()


def test_a_hooks_verdict(site):
    site.deploy(
        {"redactor": hooking(site, "redactor", rewriting("text.replace(/sk-.*/, 'sk-***')"), ["rewrite"])}
    )
    assert follow(site, "hooks.md") == "allow\nkey sk-***\n"


def test_a_plugin_from_a_profile(site):
    site.write_policy({})
    profile(site, {"dsh-notes": bundle("dsh-notes", "tool('notes_add', () => 'added')")})
    assert "plugin profile:web/dsh-notes  1.0.0" in follow(site, "sources.md")
    assert site.call("notes_add")["text"] == "added"


def test_the_audit_log_a_signature_and_an_approval(site):
    site.deploy({"notes": site.plugin("notes", "tool('notes_add', () => 'added')", tools={"*": "ask"})})
    (waiting,) = re.findall(r"dshgate approve (\w+)", site.call("notes_add", {"text": "hello"})["text"])
    instead = {" --follow": "", "sudo ": "", "/etc/dshgate": site.root, "5c1f0a9e3b7d42c68e10": waiting}
    printed = follow(site, "trust.md", instead | {"dshgate ": "yes passphrase | dshgate "})
    assert f"Approved {waiting}" in printed and f"Rejected {waiting}" in printed
    site.run("check", status=0, env={"DSHGATE_TRUST": str(site.root / "trusted")})
