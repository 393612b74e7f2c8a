import shlex

import pytest

from dshgate.gateway.errors import GatewayError
from dshgate.gateway.packages.sources import normalise
from tests.packages.making import write

SPELLINGS = {
    "npm:dsh-notes": ["dsh-notes", "npm:dsh-notes", "dsh plugin --profile web add dsh-notes", "-w dsh-notes"],
    "npm:@me/notes@^1.2": ["@me/notes@^1.2", "alias@npm:@me/notes@^1.2", "--profile web @me/notes@^1.2"],
    "npm:notes@next": ["notes@next", "'npx @deepseek-ai/dsh plugin --profile=web add \"notes@next\"'"],
    "github:me/notes.js": [
        "me/notes.js",
        "https://github.com/me/notes.js/",
        "git+https://github.com/me/notes.js.git",
        "git@github.com:me/notes.js.git",
        "git+ssh://git@github.com/me/notes.js.git",
        "notes@github:me/notes.js",
    ],
    "github:me/notes#fix/a": ["github:me/notes#fix/a", "git+https://github.com/me/notes.git#fix/a"],
    "github:me/notes#path:/a/b": ["github:me/notes#path:a/b/", "me/notes#path:/a/b"],
    "github:me/notes#v1&path:/a": [
        "github:me/notes#path:/a&v1",
        "github:me/notes#v1::path:a",
        "https://github.com/me/notes/tree/v1/a",
    ],
    "https://github.com/me/n/releases/download/v1/n.tgz": [
        "https://github.com/me/n/releases/download/v1/n.tgz"
    ],
    "./plugins/here": ["here", "./here/", "file:here", "link:./here", "../plugins/here"],
    "./plugins/absent.tgz": ["absent.tgz"],
    "./plugins/a b": ["'./a b'"],
    "../outside": ["../../outside"],
    ".": [".."],
    "~/notes": ["~/notes"],
    "/opt/notes": ["/opt/notes", "file:///opt/notes"],
    "profile:web/@me/notes": ["profile:web/@me/notes"],
    "builtin:dsh-tool-web": ["builtin:dsh-tool-web"],
}


@pytest.mark.parametrize("source", SPELLINGS)
def test_every_spelling_gives_one_source(site, source):
    cwd = write(site.folder / "plugins", {"here/package.json": "{}"})
    for typed in SPELLINGS[source]:
        assert normalise(shlex.split(typed), cwd, site.folder) == source, typed
    assert normalise([source], site.folder, site.folder) == source


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("a b", "one source, not 2"),
        ("--profile web", "one source, not 0"),
        ("http://host.test/a.tgz", "https:// archive"),
        ("gitlab:me/notes", "no source"),
        ("github:me/..", "no source"),
        ("github:me/notes#../../../other", "leads out"),
        ("github:me/notes#path:../x", "leads out"),
        ("github:me/notes#semver:^1", "cannot select a commit"),
        ("npm:../x", "no source"),
        ("https://me:hunter2@host.test/a.tgz", "cannot hold a password"),
    ],
)
def test_bad_spelling_is_named(site, typed, cause):
    with pytest.raises(GatewayError, match=cause):
        normalise(typed.split(), site.folder, site.folder)
