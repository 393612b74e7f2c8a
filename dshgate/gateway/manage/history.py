"""What the state folder remembers of a plugin between commands: its previous pin, and what `learn` showed."""

from pathlib import Path

from dshgate.gateway.state import State
from dshgate.gateway.trust.lock import Lock, Pin, dump_lock, parse_lock


def previous_locks(state: State, policy: Path) -> list[Path]:
    return sorted(state.of_policy(policy, "previous").glob("*.lock"))


def _previous_lock(state: State, policy: Path, name: str) -> Path:
    return state.of_policy(policy, "previous") / f"{name}.lock"


def previous_pin(state: State, policy: Path, name: str) -> Pin | None:
    file = _previous_lock(state, policy, name)
    return parse_lock(file.read_bytes(), file).plugins.get(name) if file.exists() else None


def as_previous(state: State, policy: Path, name: str, pin: Pin) -> tuple[Path, bytes]:
    """The file to write, and its content, for `previous_pin` to give this pin."""
    return _previous_lock(state, policy, name), dump_lock(Lock(plugins={name: pin}))


def shown_lesson(state: State, policy: Path, name: str) -> Path:
    return state.of_policy(policy, "shown") / f"{name}.json"


def forget(state: State, policy: Path, name: str) -> None:
    """So that another plugin under this name inherits neither."""
    for file in (_previous_lock(state, policy, name), shown_lesson(state, policy, name)):
        file.unlink(missing_ok=True)
