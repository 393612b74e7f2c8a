"""A dynamic plugin's state, in the shapes that dsh's tools give it."""

from typing import Any

from dshgate.gateway.runtime.dynamic.catalog import Definition, Package

View = dict[str, Any]


def _present(**fields: Any) -> View:
    return {name: value for name, value in fields.items() if value is not None}


def _pointers(definition: Definition) -> View:
    return _present(currentPackageId=definition.current, nextPackageId=definition.next)


def _state(definition: Definition) -> str:
    if attempt := definition.attempt_in("awaiting-approval", "starting"):
        return attempt.status
    if definition.attempt_in("failed", "rejected"):
        return "failed"
    if definition.active:
        return "running"
    return "stopped" if definition.current else "defined"


def _about(package: Package) -> View:
    return {"packageId": package.id, "name": package.name, "purpose": package.purpose}


def defined(package: Package) -> View:
    return {"pluginId": package.plugin, **_about(package), "hasHostHalf": True, "hasClientHalf": False}


def run(definition: Definition) -> View:
    """The latest attempt, once it runs or waits."""
    attempt, active = definition.latest, definition.active
    assert attempt
    view = {"status": attempt.status, "pluginId": definition.id, "packageId": attempt.package}
    view |= {"pluginRunId": attempt.id} | _pointers(definition)
    if not active or active.id != attempt.id:
        return view | {"mode": attempt.mode}
    return view | {
        "host": {"status": "running", "provides": active.provides, "waitingFor": []},
        "client": {"status": "absent", "waitingFor": []},
        "tools": [tool.name for tool in active.manifest.tools],
        **_present(notes=active.manifest.notes or None),
    }


def summary(definition: Definition, name: str) -> View:
    active, waiting = definition.active, definition.attempt_in("awaiting-approval")
    return _present(
        pluginId=definition.id,
        name=name,
        packageCount=len(definition.packages),
        state=_state(definition),
        **_pointers(definition),
        activeRun=active and {"pluginRunId": active.id, "packageId": active.package},
        pendingApproval=waiting
        and {"pluginRunId": waiting.id, "packageId": waiting.package, "mode": waiting.mode},
    )


def plugin(definition: Definition, name: str, packages: list[Package]) -> View:
    rows = [
        _about(each)
        | {"hasHostHalf": True, "hasClientHalf": False}
        | {"isCurrent": each.id == definition.current, "isNext": each.id == definition.next}
        for each in packages
    ]
    return {"mode": "plugin", **summary(definition, name), "packages": rows}


def package(definition: Definition, name: str, shown: Package) -> View:
    host: View = {"status": "stopped", "provides": [], "waitingFor": [], "handlers": []}
    if (active := definition.active) and active.package == shown.id:
        host |= {"status": "running", "provides": active.provides}
    elif (attempt := definition.latest) and attempt.package == shown.id:
        if attempt.status in ("failed", "rejected"):
            host |= {"status": "failed", "error": attempt.error.partition("\n")[0], "stack": attempt.error}
        elif attempt.status != "stopped":
            host["status"] = "pending"
    return {
        "mode": "package",
        "plugin": summary(definition, name),
        **_about(shown),
        "code": {"host": shown.code},
        "runtime": {
            "state": _state(definition),
            "host": host,
            "client": {"status": "absent", "waitingFor": []},
        },
    }
