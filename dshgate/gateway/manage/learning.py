"""Shows a lesson as a diff of the policy, and later writes exactly that."""

import json

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.files import write_atomically
from dshgate.gateway.manage import history
from dshgate.gateway.manage.change import Change, rules_of
from dshgate.gateway.manage.differences import changed_lines
from dshgate.gateway.manage.lessons import Learner, Lesson
from dshgate.gateway.runtime.grants import check_grants
from dshgate.gateway.trust.audit import read_records


def recorded_denials(change: Change, name: str) -> list[tuple[str, str]]:
    """Each kind and target once, since the plugin was last added under this name."""
    denials: dict[tuple[str, str], None] = {}
    for record in read_records(change.state):
        if record.get("plugin") != name or record.get("policy") != str(change.path):
            continue
        if record.get("event") == "denial":
            denials[str(record.get("kind")), str(record.get("target"))] = None
        elif record.get("event") == "remove" or record.get("cause") == "add":
            denials.clear()
    return list(denials)


def _edit(change: Change, name: str, keys: dict[str, object]) -> list[str]:
    with change.editing() as text:
        before = bytes(text)
        text.extend(("plugins", name), keys)
    lines = changed_lines(before.decode("utf-8-sig"), bytes(text).decode("utf-8-sig"), context=3)
    return [f"--- {change.path}", f"+++ {change.path}", *lines] if lines else []


def _basis(change: Change, name: str) -> str:
    with change.editing() as text:
        return json.dumps(text.get(("plugins", name)), sort_keys=True)


def show_lesson(change: Change, name: str) -> tuple[Lesson, list[str]]:
    """The lesson and its diff, which `apply_lesson` will now write."""
    rules_of(change.deployment, name)
    lesson = Learner(change.deployment, name).learn(recorded_denials(change, name))
    shown = history.shown_lesson(change.state, change.path, name)
    shown.unlink(missing_ok=True)
    if not lesson.keys:
        return lesson, []
    basis, diff = _basis(change, name), _edit(change, name, lesson.keys)
    write_atomically(shown, json.dumps({"basis": basis, "keys": lesson.keys}).encode())
    return lesson, diff


def apply_lesson(change: Change, name: str) -> list[str]:
    """Denials recorded since the diff was shown play no part. Other plugins' entries may have changed."""
    rules_of(change.deployment, name)
    file = history.shown_lesson(change.state, change.path, name)
    if not file.exists():
        raise BadUsage(f"no diff is waiting for {name}; run `dshgate learn {name}` and read it first")
    shown = json.loads(file.read_bytes())
    if shown["basis"] != _basis(change, name):
        raise BadUsage(
            f"the entry of {name} changed since the diff was shown; run `dshgate learn {name}` again"
        )
    diff = _edit(change, name, shown["keys"])
    check_grants(change.deployment, name, rules_of(change.deployment, name))
    change.audit("learn", plugin=name, grants=shown["keys"])
    change.commit()
    file.unlink()
    return diff
