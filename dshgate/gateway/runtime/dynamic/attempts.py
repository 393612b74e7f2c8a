"""How a run moves a definition's pointers. No I/O: each step is one edit of the catalog.

`current` is the last package that fully started, and `next` the target that has not.
"""

import time

from dshgate.gateway.errors import CallFailed
from dshgate.gateway.runtime.dynamic.catalog import Active, Attempt, Contents, Definition, Mode


def _is_repeat(definition: Definition, package: str, mode: Mode) -> bool:
    """An approved package starts by itself, so the model's second request may find the work done."""
    # A `run` of what is running is a restart.
    under_way = ("awaiting-approval", "starting", *(["running"] if mode == "update" else []))
    attempt = definition.attempt_in(*under_way)
    return attempt is not None and (attempt.package, attempt.mode) == (package, mode)


def _check_mode(definition: Definition, package: str, mode: Mode) -> None:
    current = definition.current
    if mode == "update" and current is None:
        raise CallFailed(f'no package of {definition.id} has started yet; use mode "run"')
    if mode == "update" and current == package:
        raise CallFailed(f'{package} is already current; use mode "run"')
    if mode == "run" and current not in (None, package):
        raise CallFailed(f'{package} is not the current package, which is {current}; use mode "update"')


def request(contents: Contents, definition: Definition, package: str, mode: Mode) -> Attempt:
    """Replaces an attempt that is still under way. The old run goes on until the new one is claimed."""
    if definition.latest and _is_repeat(definition, package, mode):
        return definition.latest
    _check_mode(definition, package, mode)
    contents.runs_made += 1
    definition.next = package
    definition.latest = Attempt(
        id=f"run-{contents.runs_made}", package=package, mode=mode, status="awaiting-approval"
    )
    return definition.latest


def _latest(contents: Contents, attempt_id: str, status: str) -> tuple[Definition, Attempt] | None:
    """None if it was stopped, replaced, rejected or undefined meanwhile."""
    for definition in contents.plugins:
        if (attempt := definition.attempt_in(status)) and attempt.id == attempt_id:
            return definition, attempt
    return None


def claim(contents: Contents, attempt_id: str, seconds: float) -> bool:
    """Of all the gateways that see an approval, one makes the first start."""
    if found := _latest(contents, attempt_id, "awaiting-approval"):
        definition, attempt = found
        attempt.status, attempt.deadline = "starting", time.time() + seconds
        definition.active = None
    return found is not None


def succeed(contents: Contents, active: Active) -> None:
    if found := _latest(contents, active.id, "starting"):
        definition, attempt = found
        attempt.status = "running"
        definition.active, definition.current, definition.next = active, active.package, None


def fail(contents: Contents, attempt_id: str, error: str) -> None:
    if found := _latest(contents, attempt_id, "starting"):
        found[1].status, found[1].error = "failed", error


def stop(definition: Definition) -> None:
    if attempt := definition.attempt_in("awaiting-approval", "starting", "running"):
        attempt.status = "stopped"
    definition.active = None
