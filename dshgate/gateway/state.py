"""The state folder: where everything that dshgate keeps between runs lives."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class State:
    root: Path

    @classmethod
    def from_environment(cls) -> "State":
        base = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        return cls(Path(os.environ.get("DSHGATE_HOME") or f"{base}/dshgate").expanduser().resolve())

    def folder(self, *parts: str) -> Path:
        """A folder beneath the root, made if it is missing. Only the owner can enter the root."""
        path = self.root.joinpath(*parts)
        if not path.is_dir():
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, parents=True, exist_ok=True)
        return path

    def of_policy(self, policy: Path, *parts: str) -> Path:
        """A folder that belongs to the policy at this real path."""
        return self.folder("policies", hashlib.sha256(os.fsencode(policy)).hexdigest()[:24], *parts)

    def home(self, policy: Path, plugin: str) -> Path:
        """Not made here: a home appears at the plugin's first launch."""
        return self.of_policy(policy, "homes") / plugin

    def log(self, policy: Path, plugin: str) -> Path:
        return self.of_policy(policy, "logs") / f"{plugin}.log"
