"""What a bundle remembers of the deployer's shell, so that the plugin needs nothing from HA's environment."""

import json
from dataclasses import asdict, dataclass

NAME = "dshplgadapter"


@dataclass(frozen=True)
class Record:
    policy: str
    state: str
    home: str
    search_path: str  # so that `exec: [git]` means the program that `check` showed
    keys: list[str]  # trusted public keys, in hex
    guarded: list[str]  # the `hooks.tools` patterns that must fail closed if the gateway cannot start

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Record":
        return cls(**json.loads(text))
