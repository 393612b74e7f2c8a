"""Outside a jail an absent file fails as an ungranted one does inside, which is all that the sidecar sees."""

import pytest

RUN = """
    const cp = await import('node:child_process'), fsp = await import('node:fs/promises')
    const { promisify } = require('node:util')
    const attempts = { %s }
    tool('try', async ({ index }) => {
      try { return String(await attempts[index]()) }
      catch (error) { return String(error.code ?? error.cause?.code) }
    })"""

ATTEMPTS = {
    "fs.readFileSync('gone/a')": ("ENOENT", [("read", "gone/a")]),
    "fs.existsSync('gone/b') || fs.existsSync('gone/b')": ("false", [("read", "gone/b")]),
    "fs.statSync('gone', { throwIfNoEntry: false })": ("undefined", [("read", "gone")]),
    "fs.writeFileSync('gone/c', Buffer.of(1))": ("ENOENT", [("write", "gone/c")]),
    "promisify(fs.readdir)('gone')": ("ENOENT", [("read", "gone")]),
    "fsp.open('gone/d', 'a')": ("ENOENT", [("write", "gone/d")]),
    "fsp.copyFile('here', 'gone/e')": ("ENOENT", [("write", "gone/e")]),
    "fs.createReadStream('gone/f').toArray()": ("ENOENT", [("read", "gone/f")]),
    "ctx.fs.resolve('gone/deep/g').then(file => ctx.fs.readText(file))": (
        "FS_NOT_FOUND",
        [("read", "gone/deep/g")],
    ),
    "fs.readFileSync('here', 'utf8') + typeof fs.realpathSync.native": ("textfunction", []),
    "fs.mkdirSync('here')": ("EEXIST", []),
    "promisify(cp.execFile)('/opt/absent-a')": ("ENOENT", [("exec", "absent-a")]),
    "cp.spawnSync('absent-b').error.code": ("ENOENT", [("exec", "absent-b")]),
    "promisify(cp.exec)('absent-c --help')": ("127", [("exec", "absent-c")]),
    "cp.spawnSync('bash', ['-c', 'absent-d | cat']).status": ("0", [("exec", "absent-d")]),
    "promisify(cp.exec)('echo fine >&2').then(({ stderr }) => stderr)": ("fine\n", []),
    "process.env.SERVICE_TOKEN": ("undefined", [("env", "SERVICE_TOKEN")]),
    "[process.env.NODE_ENV, process.env.lower, require('library').read(), !!process.env.HOME]": (
        ",,,true",
        [],
    ),
    "(process.env.MADE = 1, typeof structuredClone(process.env).MADE)": ("string", []),
    "ctx.get('credentials').resolve('API_KEY')": ("undefined", [("env", "API_KEY")]),
    "fetch('http://127.0.0.1:4199/')": ("ECONNREFUSED", []),
    "fetch('http://[::1]:4199/').catch(() => 'failed')": ("failed", [("host", "[::1]:4199")]),
}


@pytest.fixture
def attempting(car):
    (car.site.workspace / "here").write_text("text")
    car.package({"node_modules/library/index.js": "exports.read = () => process.env.LIBRARY_SWITCH"})
    attempts = ",\n".join(f"{index}: () => {code}" for index, code in enumerate(ATTEMPTS))
    car.load_body(RUN % attempts, inject=["tools", "fs"])
    return car


def test_each_failure_is_explained_before_the_reply_and_behaves_as_ever(attempting):
    assert attempting.heard("denied") == []
    workspace = f"{attempting.site.workspace}/"
    for index, (code, expected) in [*enumerate(ATTEMPTS.items())] * 2:
        attempting.received.clear()
        outcome = attempting.text("try", index=index)
        told = [(denial["kind"], denial["target"]) for denial in attempting.heard("denied")]
        absolute = [(kind, workspace * (kind in ("read", "write")) + target) for kind, target in expected[1]]
        assert (outcome, told) == (expected[0], absolute), code


def test_a_flood_of_failures_is_bounded(car):
    car.load_body("tool('search', () => { for (let i = 0; i < 5000; i++) fs.existsSync(`gone-${i}`) })")
    car.call("search")
    assert len(car.heard("denied")) == 64


def test_a_dynamic_plugins_failures_are_explained_too(car):
    car.load({"code": "process.getBuiltinModule('node:fs').existsSync('/gone'); return () => {}"})
    assert car.heard("denied") == [{"kind": "read", "target": "/gone"}]
