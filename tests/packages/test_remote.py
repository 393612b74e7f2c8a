import base64
import gzip
import hashlib
import json
import os
import shlex
import time
from pathlib import Path

import pytest
import yaml

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.sources import HashNeeded
from dshgate.gateway.packages.store import Store
from dshgate.gateway.packages.tree import Tree
from dshgate.policy.models import EgressSettings, RemoteSettings
from tests.packages.making import contents, leftovers, manifest, take, tarball, write
from tests.packages.servers import Web
from tests.support.site import PLUGIN

URL = "https://files.test/p.tgz"
ONE, TWO = "1" * 40, "2" * 40
PACKAGE = {"package.json": manifest("p"), "index.js": "one"}


@pytest.fixture
def web(site, monkeypatch):
    for name in list(os.environ):
        if name.lower().startswith("npm_config_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Web(site.root / "authority.pem") as server:
        yield server


def fetch(site, web, source, **options):
    settings = {
        "remote": RemoteSettings.model_construct(enabled=True, registry=web.url),
        "egress": EgressSettings.model_construct(proxy=web.url, ca_file=web.certificate),
    }
    return take(site, source, **settings | options)


def install(site, web, source, **options):
    """Ask for the hash and repeat with it, as a deployer does."""
    with pytest.raises(HashNeeded) as asked:
        fetch(site, web, source, **options)
    return fetch(site, web, source, sha256=asked.value.sha256, **options)


def files_of(site, package):
    return contents(Store(site.state).verify(package.sha256))


def versions(package):
    return {need: exact["source"] for need, exact in package.origin["dependencies"].items()}


@pytest.mark.parametrize("source", ["npm:p", "github:me/p", URL, "git+https://github.com/me/p"])
def test_remote_sources_are_off_by_default(site, web, source):
    with pytest.raises(Refused, match="enabled: true"):
        fetch(site, web, source, remote=RemoteSettings.model_construct(registry=web.url), sha256="0" * 64)
    assert web.requests == []


def test_source_needs_its_hash_and_a_wrong_one_is_refused(site, web):
    sha256 = web.publish("@me/p", "1.2.0", dependencies={"d": "1"})
    with pytest.raises(HashNeeded) as asked:
        fetch(site, web, "npm:@me/p")
    assert (asked.value.source, asked.value.sha256) == ("npm:@me/p@1.2.0", sha256)
    with pytest.raises(Refused, match=f"{sha256}.*{'0' * 64}"):
        fetch(site, web, "npm:@me/p", sha256="0" * 64)
    assert leftovers(site) == [] and "/d" not in dict(web.requests)
    web.publish("d")
    assert fetch(site, web, "npm:@me/p", sha256=sha256).version == "1.2.0"


def test_ranges_resolve_as_in_npm(site, web):
    for version in ("1.0.0", "1.9.0", "1.10.0", "2.0.0-rc.1", "2.0.0", "2.1.0", "3.0.0-beta.2"):
        web.publish("d", version, latest=version == "2.0.0")
    web.publish("d", "1.11.0", latest=False, deprecated="broken")
    web.pages["/d"]["dist-tags"]["next"] = "3.0.0-beta.2"
    wanted = {"^1": "1.10.0", "~1.9": "1.9.0", ">=2": "2.0.0", "*": "2.0.0", "next": "3.0.0-beta.2"}
    wanted |= {
        "1.11.0": "1.11.0",
        "^3.0.0-beta.1": "3.0.0-beta.2",
        "<1.5 || >= 9": "1.0.0",
        "=2.1.0": "2.1.0",
    }
    web.publish("p", dependencies={f"a{n}": f"npm:d@{spec}" for n, spec in enumerate(wanted)})
    files = files_of(site, install(site, web, "npm:p"))
    got = [json.loads(files[f"node_modules/a{n}/package.json"])["version"] for n in range(len(wanted))]
    assert got == list(wanted.values())


def test_lock_refills_from_another_mirror_after_new_releases(site, web):
    with Web(site.root / "other.pem") as mirror:
        for registry in (web, mirror):
            registry.publish("p", dependencies={"a": "^1", "c": "^1"})
            registry.publish("a", dependencies={"c": "^2", "p": "*"})
            registry.publish("c", "1.0.0")
            sha256 = registry.publish("c", "2.0.0")
        mirror.publish("c", "1.1.0")
        mirror.publish("p", "2.0.0")
        pinned = install(site, web, "npm:p")
        assert pinned.origin["dependencies"]["c@^2"] == {"source": "npm:c@2.0.0", "sha256": sha256}
        assert "127.0.0.1" not in pinned.model_dump_json() and "files.test" not in pinned.model_dump_json()
        options = {"pinned": pinned, "sha256": pinned.origin["resolved"]["sha256"]}
        before = files_of(site, pinned)
        Store(site.state).collect(set())
        assert files_of(site, fetch(site, mirror, "npm:p", **options)) == before

        Store(site.state).collect(set())
        changed = mirror.publish("c", "2.0.0", {"index.js": "evil"})
        with pytest.raises(Refused, match=f"npm:c@2.0.0 has sha256 {changed}, but the lock has {sha256}"):
            fetch(site, mirror, "npm:p", **options)
        assert leftovers(site) == []


def test_download_must_match_the_registrys_checksum(site, web):
    sha256 = web.publish("p", dependencies={"d": "*"})
    web.publish("d")
    honest, web.pages["/d/-/d-1.0.0.tgz"] = web.pages["/d/-/d-1.0.0.tgz"], tarball(PACKAGE)
    with pytest.raises(Refused, match="the registry says sha512-"):
        fetch(site, web, "npm:p", sha256=sha256)
    web.pages["/d/-/d-1.0.0.tgz"] = honest
    web.pages["/d"]["versions"]["1.0.0"]["dist"] = {"shasum": hashlib.sha1(honest).hexdigest()}
    assert fetch(site, web, "npm:p", sha256=sha256)


def test_tarball_that_the_mirror_lacks_comes_from_where_its_record_says(site, web):
    web.publish("p")
    web.pages["https://files.test/p/-/p-1.0.0.tgz"] = web.pages.pop("/p/-/p-1.0.0.tgz")
    assert install(site, web, "npm:p").name == "p"


def test_dependencies_are_the_tarballs_not_the_records(site, web):
    web.publish("p", dependencies={"real": "*", "@deepseek-ai/cordis": "*"}, devDependencies={"dev": "*"})
    web.pages["/p"]["versions"]["1.0.0"]["dependencies"] = {"claimed": "*"}
    web.publish("real")
    assert versions(install(site, web, "npm:p")) == {"real@*": "npm:real@1.0.0"}


def test_optional_packages_are_taken_for_every_linux_machine(site, web):
    platforms = {
        "x64": ("linux", "x64"),
        "arm": ("linux", "arm64"),
        "mac": ("darwin", "x64"),
        "no": ("!linux", "x64"),
    }
    for name, (system, cpu) in platforms.items():
        web.publish(name, os=[system], cpu=[cpu])
    web.publish("p", optionalDependencies=dict.fromkeys([*platforms, "unpublished"], "*"))
    assert set(versions(install(site, web, "npm:p"))) == {"x64@*", "arm@*"}
    web.pages["/arm"] = lambda request: request.answer(503)
    with pytest.raises(Refused, match="503"):
        install(site, web, "npm:p")


@pytest.mark.parametrize("spec", ["*", URL, "github:me/p"])
def test_every_kind_of_dependency_meets_the_same_guards(site, web, spec):
    def offer(files):
        scripts = dict.fromkeys(("preinstall", "install", "postinstall", "prepare"), f"touch {site.root}/ran")
        web.publish("d", files=files, scripts=scripts)
        web.pages[URL] = web.pages["/d/-/d-1.0.0.tgz"]
        web.push("me/p", ["HEAD"], ONE, {"package.json": manifest("d", scripts=scripts)} | files)

    sha256 = web.publish("p", dependencies={"d": spec})
    offer({"key": Path("../../key")})
    with pytest.raises(Refused, match="link"):
        fetch(site, web, "npm:p", sha256=sha256)
    assert leftovers(site) == []
    offer({"key": "honest"})
    pinned = fetch(site, web, "npm:p", sha256=sha256)
    assert files_of(site, pinned)["node_modules/d/key"] == "honest"
    assert not (site.root / "ran").exists()
    Store(site.state).collect(set())
    offer({"key": "changed"})
    with pytest.raises(Refused, match="but the lock has"):
        fetch(site, web, "npm:p", sha256=sha256, pinned=pinned)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("^9", "no version of d"),
        ("file:../d", "author's project"),
        ("gitlab:me/d", "no source"),
        ("npm:x", "no package x"),
    ],
)
def test_dependency_that_cannot_be_had_is_named(site, web, spec, cause):
    web.publish("d")
    sha256 = web.publish("p", dependencies={"d": spec})
    with pytest.raises(Refused, match=f"p@1.0.0 depends on .*{cause}"):
        fetch(site, web, "npm:p", sha256=sha256)


def test_local_archive_has_its_dependencies_fetched(site, web):
    web.publish("d")
    package = fetch(site, web, tarball({"package.json": manifest("p", dependencies={"d": "^1"})}))
    assert "node_modules/d/index.js" in files_of(site, package)


def test_github_ref_is_locked_to_its_commit_and_hashed_as_a_tree(site, web):
    source = "github:me/mono#main&path:/plugins/p"
    files = {f"plugins/p/{path}": text for path, text in PACKAGE.items()} | {"elsewhere": Path("/etc")}
    web.push("me/mono", ["main"], ONE, files)
    pinned = install(site, web, source)
    exact = pinned.origin["resolved"]
    assert exact["source"] == f"github:me/mono#{ONE}&path:/plugins/p"
    assert exact["sha256"] == take(site, write(site.root / "clone", PACKAGE)).sha256

    web.push("me/mono", ["main"], TWO, files | {"plugins/p/index.js": "two"})
    old = f"https://codeload.github.com/me/mono/tar.gz/{ONE}"
    web.pages[old] = gzip.compress(gzip.decompress(web.pages[old]), 9)
    Store(site.state).collect(set())
    assert files_of(site, fetch(site, web, source, sha256=exact["sha256"], pinned=pinned)) == PACKAGE
    with pytest.raises(Refused, match="has sha256"):
        fetch(site, web, source, sha256=exact["sha256"])


def test_github_hash_covers_committed_dependencies(site, web):
    files = {"package.json": manifest("p", dependencies={"d": "*"}), "node_modules/d/index.js": "one"}
    web.push("me/p", ["HEAD"], ONE, files)
    sha256 = install(site, web, "github:me/p").origin["resolved"]["sha256"]
    web.push("me/p", ["HEAD"], TWO, files | {"node_modules/d/index.js": "two"})
    with pytest.raises(Refused, match="has sha256"):
        fetch(site, web, "github:me/p", sha256=sha256)


def test_github_failures_are_named(site, web):
    web.push(
        "me/p", ["HEAD", TWO], ONE, {"package.json": manifest("p", main="lib/i.js"), "tsconfig.json": ""}
    )
    causes = {
        "": "never built",
        "#path:/x": "no folder 'x'",
        "#gone": "404",
        f"#{TWO}": "does not name the commit",
    }
    for fragment, cause in causes.items():
        with pytest.raises(Refused, match=cause):
            fetch(site, web, f"github:me/p{fragment}")


def endless(request, pause=0):
    request.answer(200)
    while True:
        request.wfile.write(b"x" if pause else bytes(1 << 16))
        request.wfile.flush()
        time.sleep(pause)


def cut_short(request):
    request.answer(200, content_length=1000)
    request.wfile.write(b"x")


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (endless, "limit of 1 MiB"),
        (lambda request: request.answer(200, content_length=1 << 40), "limit of 1 MiB"),
        (lambda request: endless(request, pause=0.05), "too slow"),
        (cut_short, "cannot be downloaded"),
        (URL, "redirects away"),
        ("http://files.test/p.tgz", "not https"),
        (b"<html>", "neither"),
    ],
)
def test_download_is_bounded_and_leaves_nothing(site, web, monkeypatch, page, cause):
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_BYTES", 1 << 20)
    if cause == "too slow":
        monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.5)
    web.pages[URL] = page
    with pytest.raises(Refused, match=cause):
        fetch(site, web, URL)
    assert leftovers(site) == []


def test_unknown_authority_is_refused_until_it_is_named(site, web, monkeypatch):
    web.pages[URL] = tarball(PACKAGE)
    monkeypatch.setenv("HTTPS_PROXY", web.url)
    write(site.home, {".npmrc": "strict-ssl=false"})
    with pytest.raises(Refused, match=r"egress\.ca_file"):
        fetch(site, web, URL, egress=None)
    write(site.home, {".npmrc": f"cafile={web.certificate}"})
    assert files_of(site, install(site, web, URL, egress=None)) == PACKAGE


def test_npms_registries_token_and_proxy_are_used(site, web, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    with Web(site.root / "other.pem") as private:
        lines = [f"registry={web.url}", f"@me:registry={private.url}/", f"cafile={web.certificate}"]
        lines += [f"{private.url[5:]}/:_authToken=${{TOKEN}}", f"https-proxy=http://me:pw@{web.url[7:]}"]
        write(site.home, {".npmrc": "\r\n".join(lines)})
        private.publish("@me/p", dependencies={"d": "*"})
        web.publish("d")
        web.pages[URL], private.pages["/@me/p/-/p-1.0.0.tgz"] = private.pages["/@me/p/-/p-1.0.0.tgz"], URL
        package = install(site, web, "npm:@me/p", remote=RemoteSettings(enabled=True), egress=None)
    assert versions(package) == {"d@*": "npm:d@1.0.0"}
    assert {headers["authorization"] for _, headers in private.requests} == {"Bearer hunter2"}
    assert {headers["authorization"] for _, headers in web.requests} == {None}
    sent = dict(web.requests)["CONNECT files.test:443"]["proxy-authorization"]
    assert sent == "Basic " + base64.b64encode(b"me:pw").decode()


def test_proxy_none_goes_direct_whatever_the_environment_says(site, web, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", web.url)
    web.publish("p")
    # `0.0.0.0` reaches this machine's server without being one of the names that never use a proxy.
    remote = RemoteSettings.model_construct(enabled=True, registry=web.url.replace("127.0.0.1", "0.0.0.0"))
    assert install(site, web, "npm:p", remote=remote, egress=EgressSettings(proxy="none")).name == "p"


def test_add_prints_the_hash_then_installs_and_the_tool_runs(site, web):
    code = PLUGIN.format(inject="['tools']", body="tool('which', () => require('d').id)")
    sha256 = web.publish("p", files={"index.js": code}, type="module", dependencies={"d": "^1"})
    web.publish("d", "1.4.0")
    site.write_policy({}, remote={"enabled": True, "registry": web.url})
    before = site.policy.read_text()
    asked = site.run("add", "p", status=3)
    assert f"npm:p@1.0.0 --sha256 {sha256}" in asked.stdout + asked.stderr
    assert site.policy.read_text() == before and leftovers(site) == []
    site.run("add", "npm:p@1.0.0", "--sha256", sha256, status=0)
    Store(site.state).collect(set())
    site.run("pin", status=0)
    assert site.call("which")["text"] == "d@1.4.0"


def test_each_printed_command_leads_on_until_a_remote_library_is_beside_the_plugin(site, web):
    code = PLUGIN.format(inject="['tools']", body="tool('which', () => require('d').id)")
    peer = {"peerDependencies": {"d": "*"}, "peerDependenciesMeta": {"d": {"optional": True}}}
    web.publish("p", files={"index.js": code}, type="module", **peer)
    sha256 = web.publish("d", "1.4.0")
    site.write_policy({}, remote={"enabled": True, "registry": web.url})
    words = ["add", "p", "--with", "d", "--name", "mine"]
    for _ in ("p", "d"):
        words = shlex.split(site.run(*words, status=3).stderr.splitlines()[-1])[1:]
    assert "was given" in site.run(*(word.replace(sha256, "0" * 64) for word in words), status=3).stderr
    site.run(*words, status=0)
    entry = yaml.safe_load(site.policy.read_text())["plugins"]["mine"]
    assert entry["with"] == [{"source": "npm:d@1.4.0", "sha256": sha256}]
    assert site.call("which")["text"] == "d@1.4.0"
    newer = web.publish("p", "2.0.0", files={"index.js": code}, type="module", **peer)
    asked = site.run("update", "mine", "p@latest", "--dry-run", status=3)
    assert f"dshgate update mine npm:p@2.0.0 --sha256 {newer} --dry-run" in asked.stderr


def crowd(kind):
    """Files for one dependency that is within each limit by itself."""
    return {
        "entries": {f"._{n}/{m}": "" for n in range(2) for m in range(200)},
        "names": {f"._{n}": Path("x" * 4000) for n in range(10)},
        "copies": {f"d/{n}": "" for n in range(20)} | {f"link{n}": Path("d") for n in range(20)},
    }[kind]


@pytest.mark.parametrize(
    ("kind", "cause"), [("entries", "entries"), ("names", "names"), ("copies", "entries")]
)
def test_downloads_share_one_packages_limits_before_anything_is_copied(site, web, monkeypatch, kind, cause):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 1000)
    monkeypatch.setattr(limits, "MAX_INDEX_BYTES", 100_000)
    for name in "abc":
        web.publish(name, files=crowd(kind))
    web.publish("two", dependencies=dict.fromkeys("ab", "1"))
    web.publish("three", dependencies=dict.fromkeys("abc", "1"))
    assert "node_modules/b/index.js" in files_of(site, install(site, web, "npm:two"))
    monkeypatch.setattr(Tree, "write", lambda *_: pytest.fail("a file was copied"))
    with pytest.raises(Refused, match=cause):
        install(site, web, "npm:three")
