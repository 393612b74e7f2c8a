"""The spellings of a source: those that npm and pnpm take, and the one that a policy keeps."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.packages.names import Contained, contained, package_name, quoted

ARCHIVE_SUFFIXES = (".tgz", ".tar.gz", ".zip")
_NPM = re.compile(r"(?P<name>(@[\w.~-]+/)?\w[\w.~-]*)(@(?P<range>[^:/]*))?", re.ASCII)
_GITHUB = re.compile(
    r"(?P<site>github:|git@github\.com:|(git\+)?(https?|ssh|git)://(git@)?(www\.)?github\.com[/:]|github\.com/)?"
    r"(?P<owner>\w[\w-]*)/(?P<repository>(?!\.+([/#]|$))[\w.-]+?)(\.git)?"
    r"(?(site)(/tree/(?P<ref>[^/#]+)(/(?P<folder>[^#]*))?)?/?)(#(?P<fragment>.*))?",
    re.ASCII,
)
_SCHEME = re.compile(r"[a-z][a-z+]*:")
_ALIAS = re.compile(r"(@[\w.~-]+/)?[\w.~-]+@(?=[a-z+]+:)", re.ASCII)


@dataclass(frozen=True)
class Npm:
    name: Contained
    range: str = ""

    def __str__(self) -> str:
        return f"npm:{self.name}@{self.range}" if self.range else f"npm:{self.name}"


@dataclass(frozen=True)
class GitHub:
    owner: str
    repository: str
    ref: str
    folder: Contained

    def __str__(self) -> str:
        fragment = "&".join(part for part in (self.ref, self.folder and f"path:/{self.folder}") if part)
        return f"github:{self.owner}/{self.repository}" + (fragment and f"#{fragment}")

    @property
    def url(self) -> str:
        return f"https://github.com/{self.owner}/{self.repository}/archive/{quote(self.ref or 'HEAD')}.tar.gz"


@dataclass(frozen=True)
class Url:
    url: str

    def __str__(self) -> str:
        return self.url


Remote = Npm | GitHub | Url


def is_remote(source: str) -> bool:
    """Any scheme but the local ones, so that no spelling gets round `remote.enabled`."""
    return bool(_SCHEME.match(source)) and not source.startswith(("builtin:", "profile:", "file:", "link:"))


def _github(match: re.Match[str]) -> GitHub:
    ref, folder = unquote(match["ref"] or ""), unquote(match["folder"] or "")
    for part in (match["fragment"] or "").replace("::", "&").split("&"):
        if part.startswith("path:"):
            folder = part.removeprefix("path:")
        elif ":" in part:
            raise BadUsage(f"{quoted(part)} cannot select a commit; name a tag, a branch or a commit")
        elif part:
            ref = part
    return GitHub(match["owner"], match["repository"], contained(ref), contained(folder.lstrip("/")))


def parse_remote(spec: str) -> Remote:
    if not spec.startswith("git@") and (alias := _ALIAS.match(spec)):
        spec = spec[alias.end() :]
    if match := _GITHUB.fullmatch(spec):
        return _github(match)
    if spec.startswith("https://"):
        if "@" in spec.split("/")[2]:
            raise BadUsage("a source's URL is kept in the policy and the lock, so it cannot hold a password")
        return Url(spec)
    if match := _NPM.fullmatch(spec.removeprefix("npm:")):
        return Npm(package_name(match["name"]), (match["range"] or "").strip())
    raise BadUsage(
        f"{quoted(spec)} is no source that dshgate can fetch; it takes a folder, a .tgz or .zip, "
        "profile:PROFILE/NAME, builtin:NAME, npm:NAME@VERSION, github:OWNER/REPO#REF or an https:// archive"
    )


def local_path(source: str, base: Path) -> Path:
    """Resolved by spelling, as the policy's other paths are."""
    if source.startswith("file://"):
        source = unquote(urlsplit(source).path)
    source = source.removeprefix("file:").removeprefix("link:")
    return Path(os.path.normpath(base / os.path.expanduser(source)))


def _only_spec(words: list[str]) -> str:
    """Drop the command and the options that come with a line copied from a plugin's README."""
    if len(words) == 1 and words[0].startswith(("dsh ", "npx ", "pnpm ")):
        words = [word.strip("'\"") for word in words[0].split()]
    if "add" in words[:-1]:
        words = words[words.index("add") + 1 :]
    specs = [
        word
        for word, previous in zip(words, ["", *words], strict=False)
        if word and not word.startswith("-") and previous not in ("--profile", "--registry")
    ]
    if len(specs) != 1:
        raise BadUsage(f"name one source, not {len(specs)}: {' '.join(words)}")
    return specs[0]


def normalise(words: list[str], cwd: Path, base: Path) -> str:
    """What a user typed in `cwd`, as the `source` of a policy in `base`."""
    spec = _only_spec(words)
    if spec.startswith(("builtin:", "profile:")):
        return spec
    path = local_path(spec, cwd)
    spelt_as_path = spec.startswith((".", "/", "~", "file:", "link:")) or spec.endswith(ARCHIVE_SUFFIXES)
    if is_remote(spec) or not (spelt_as_path or os.path.lexists(path)):
        return str(parse_remote(spec))
    if path.is_relative_to(base):
        return "." if path == base else f"./{path.relative_to(base)}"
    if spec.startswith("~/"):
        return spec
    return os.path.relpath(path, base) if spec.startswith(".") else str(path)
