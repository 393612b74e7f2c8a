"""A site's bundle, installed in the test kernel and started."""

import json
from contextlib import contextmanager

from tests.hologram.kernel import Kernel

ECHO = "tool('echo', args => args.text, {type: 'object', properties: {text: {type: 'string'}}})"
# `hold` runs until `release` is called, and `holding` says how many are waiting.
GATE = """
const waiting = []
let aborted = 0
tool('hold', (args, exec) => new Promise(done => {
  waiting.push(() => done('x'.repeat(args.size ?? 0) + (args.text ?? '')))
  exec.signal.addEventListener('abort', () => { aborted++; done('aborted') })
}))
tool('holding', () => String(waiting.length))
tool('aborted', () => String(aborted))
tool('release', () => { waiting.splice(0).reverse().forEach(done => done()); return 'released' })
"""


def bundle(site, **options):
    site.run("bundle", **{"status": 0} | options)
    return site.folder / "dshplgadapter_bundle.hmap"


@contextmanager
def installed(site, hmap=None, **options):
    with Kernel(site.root / "hologram", **options) as ha:
        ha.builtin["cmd_run"] = lambda arguments: {
            "status": "ok",
            "stdout": f"ran {arguments['command']}",
            "stderr": "",
            "exit_code": 0,
        }
        ha.install(hmap or bundle(site))
        yield ha


@contextmanager
def running(site, hmap=None, **options):
    with installed(site, hmap, **options) as ha:
        ha.start()
        yield ha


def failure(result):
    assert isinstance(result, dict) and result["isError"] is True, result
    return result["content"]


def ask(ha, tool, **arguments):
    """A tool's text, as JSON."""
    result = ha.invoke(tool, arguments)
    assert isinstance(result, str), result
    return json.loads(result)
