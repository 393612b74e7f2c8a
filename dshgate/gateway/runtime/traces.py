"""Deletes what a plugin has left in the state folder."""

from pathlib import Path

from dshgate.gateway.packages.store import Store
from dshgate.gateway.state import State


def delete_traces(state: State, policy: Path, name: str) -> None:
    """Its home and logs go by one rename each, so a kill leaves no half of a home in place."""
    log = state.log(policy, name)
    with Store(state).scratch() as trash:
        for index, path in enumerate(filter(Path.exists, (log, Path(f"{log}.1"), state.home(policy, name)))):
            path.chmod(0o700)  # a folder must be writable to be moved
            path.rename(trash / str(index))
