"""A plugin starts only the programs that it is granted, and they share its sandbox."""

import json
import os
import shutil
import struct
import sys

import pytest

from tests.support.jail import EVALUATE, PYTHON, deploy_js, js, js_once, regrant


@pytest.fixture(autouse=True)
def deployed(site):
    deploy_js(site)


def run(program, *arguments):
    """The program's output, or the code of an error that the plugin caught."""
    command = f"{json.dumps(str(program))}, {json.dumps(list(map(str, arguments)))}"
    return f"""return await new Promise(done =>
        require('child_process').execFile({command}, (error, out) => done(error ? `${{error.code}}` : out)))"""


@pytest.mark.parametrize("nothing", [{}, {"exec": None}, {"exec": []}])
async def test_no_process_starts_without_exec(site, nothing):
    own_node = run("/dshgate/bin/node", "-p", "6*7")
    assert (await js_once(site, own_node, **nothing)).text == "EACCES"
    assert (await js_once(site, run("node", "-p", "6*7"), exec=["node"])).text == "42\n"


async def test_a_grant_covers_that_program_and_no_other(site):
    assert (await js_once(site, run("git", "--version"), exec=["git"])).text.startswith("git version")
    for other in ("ls", "/bin/sh", "node"):
        result = await js_once(site, run(other), exec=["git"])
        assert result.text == "ENOENT"
        assert "exec:" in result.denials[0].grant


async def test_a_program_that_is_not_installed_is_an_ordinary_error(site):
    assert (await js_once(site, run("no-such-program"), exec=["no-such-program"])).text == "ENOENT"
    assert "not installed" in site.run("check").stdout


@pytest.mark.parametrize("grant", ["read", "write"])
async def test_a_file_grant_lets_nothing_be_executed(site, grant):
    tools = site.folder / "tools"
    tools.mkdir()
    program = shutil.copy(shutil.which("echo"), tools)
    assert (await js_once(site, run(program, "hi"), exec=[program])).text == "hi\n"
    assert (await js_once(site, run(program, "hi"), exec=["git"], files={grant: tools})).text == "EACCES"


async def test_a_child_has_the_same_files_and_limits(site):
    (site.workspace / "a.txt").write_text("granted")
    keys = {"exec": ["cat", "sh"], "limits": {"open_files": 99}}
    assert (await js_once(site, run("cat", "a.txt"), **keys)).text == "1"
    assert (await js_once(site, run("cat", "a.txt"), files={"read": "./workspace"}, **keys)).text == "granted"
    assert (await js_once(site, run("sh", "-c", "ulimit -Hn"), **keys)).text == "99\n"


async def test_a_program_brings_its_helpers_and_its_interpreter(site):
    script = site.root / "elsewhere/bin/report"
    script.parent.mkdir(parents=True)
    (venv := site.root / "venv").symlink_to(sys.prefix)  # a #! line cannot hold the checkout's spaces
    script.write_text(f"#!{venv}/bin/python3\nimport sqlite3, ssl, yaml\nprint(yaml.safe_load('[1]'))\n")
    script.chmod(0o755)
    assert (await js_once(site, run(script), exec=[script])).text == "[1]\n"
    files = {"write": "./workspace"}
    assert "Initialized" in (await js_once(site, run("git", "init"), exec=["git"], files=files)).text
    assert (site.workspace / ".git/hooks").is_dir()  # from git's templates


@pytest.mark.parametrize("is_conda", [True, False])
async def test_only_a_conda_environment_brings_its_whole_library_folder(site, is_conda):
    prefix = site.root / "environment"
    for folder in ("bin", "lib", "conda-meta" if is_conda else "other"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "lib/libloaded.so").write_text("loaded")
    reader = shutil.copy(shutil.which("cat"), prefix / "bin/reader")
    result = await js_once(site, run(reader, prefix / "lib/libloaded.so"), exec=[reader])
    assert result.text == ("loaded" if is_conda else "1")


async def test_a_missing_interpreter_is_named(site):
    script = site.root / "tool"
    script.write_text("#!/usr/bin/env no-such-interpreter\n")
    script.chmod(0o755)
    result = await js_once(site, "return 1", exec=[script])
    assert result.status == 4 and "no-such-interpreter" in result.text


async def test_a_package_runs_its_own_build_of_a_granted_program(site):
    entry = site.plugin("carrier", EVALUATE)
    shutil.copy(shutil.which("echo"), site.folder / "plugins/carrier/own-echo")
    site.deploy({"carrier": entry})
    for granted, expected in ((["own-echo"], "hi\n"), (["git"], "EACCES")):
        site.write_policy({"carrier": entry | {"exec": granted}})
        async with site.gateway() as gateway:
            assert (await js(gateway, run("/dshgate/packages/0/own-echo", "hi"))).text == expected


async def test_ordinary_node_code_survives_the_filter(site):
    regrant(site, exec=["node", PYTHON])
    async with site.gateway() as gateway:
        code = """
            const { spawnSync, fork } = require('child_process'), { Worker } = require('worker_threads')
            const first = emitter => new Promise((done, fail) => emitter.on('message', done).on('error', fail))
            fs.writeFileSync('/tmp/child.cjs', 'process.send("forked", () => process.exit())')
            const piped = spawnSync('node', ['-e', 'process.stdin.pipe(process.stdout)'], { input: 'piped' })
            const worker = new Worker('require("worker_threads").parentPort.postMessage("worker")', { eval: true })
            fs.copyFileSync('/tmp/child.cjs', '/tmp/copy.cjs')
            return [await first(worker), await first(fork('/tmp/copy.cjs')), piped.error ?? `${piped.stdout}`,
                    Object.keys(require('os').networkInterfaces()), process.memoryUsage().rss > 0]"""
        assert json.loads((await js(gateway, code)).text) == ["worker", "forked", "piped", ["lo"], True]


def elf_with_loader(loader):
    name = os.fsencode(loader) + b"\0"
    header = b"\x7fELF\x02".ljust(32, b"\0") + struct.pack("<Q14xHH6x", 64, 56, 1)
    return header + struct.pack("<I4xQ16xQ16x", 3, 120, len(name)) + name


@pytest.mark.parametrize("planted", ["program", "loader"])
async def test_nothing_that_a_plugin_wrote_is_run_to_find_a_programs_libraries(site, monkeypatch, planted):
    folders = {"program": site.root / "bin", "loader": site.root / "lib"}
    program, loader, marker = folders["program"] / "true", folders["loader"] / "ld", site.root / "ran"
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")

    def install():
        program.write_bytes(elf_with_loader(loader))
        loader.write_text(f"#!/bin/sh\n: > {marker}\n")
        for path in (program, loader):
            path.chmod(0o755)

    for folder in folders.values():
        folder.mkdir()
    regrant(site, exec=["true"], files={"write": folders[planted]})
    async with site.gateway() as gateway:
        assert "status 0" in (await js(gateway, "process.exit()")).text
        install()
        await js(gateway, "return 1")
    await js_once(site, "return 1", exec=[program])
    assert not marker.exists()
    site.state.of_policy(site.policy).joinpath("writable").unlink()  # as if the deployer had installed it
    await js_once(site, "return 1", exec=[program])
    assert marker.exists()


async def test_a_program_in_a_home_does_not_bring_the_users_data(site):
    data = {}
    for prefix in (site.home / ".local", site.root / "opt"):
        for folder in ("bin", "share/show"):
            (prefix / folder).mkdir(parents=True)
        (prefix / "share/show/data").write_text("data")
        program = shutil.copy(shutil.which("cat"), prefix / "bin/show")
        program.chmod(0o744)
        data[prefix.name] = (
            await js_once(site, run(program, prefix / "share/show/data"), exec=[program])
        ).text
    assert data == {".local": "1", "opt": "data"}


async def test_a_damaged_program_is_named(site):
    program = site.root / "damaged"
    program.write_bytes(elf_with_loader("/lib/ld.so")[:70])
    program.chmod(0o755)
    result = await js_once(site, "return 1", exec=[program])
    assert result.status == 4 and "damaged executable" in result.text
