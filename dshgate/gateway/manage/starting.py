"""A new deployment's first files, copied from `starter/`."""

import os
from pathlib import Path

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.files import write_atomically
from dshgate.gateway.trust.lock import lock_path

_STARTER = Path(__file__).with_name("starter")
_EXAMPLE = ("plugins/example/package.json", "plugins/example/index.js")
_GREETING = "workspace/hello.txt"


def lay_out(policy: Path, *, remote: bool) -> None:
    """Overwrites nothing. The policy comes last, so an interrupted run can be repeated."""
    folder = policy.parent
    taken = [path for path in (policy, lock_path(policy)) if os.path.lexists(path)]
    taken += [folder / name for name in _EXAMPLE if _differs(folder / name, _STARTER / name)]
    if taken:
        raise BadUsage(f"{taken[0]} exists, and init overwrites nothing; name another folder")
    for name in (*_EXAMPLE, _GREETING):
        if not os.path.lexists(target := folder / name):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, (_STARTER / name).read_bytes())
    text = (_STARTER / "dshgate.yaml").read_bytes()
    write_atomically(policy, text.replace(b"# remote:", b"remote:") if remote else text)


def _differs(path: Path, original: Path) -> bool:
    return os.path.lexists(path) and not (path.is_file() and path.read_bytes() == original.read_bytes())
