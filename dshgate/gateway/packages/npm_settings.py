"""The user's npm configuration: registries, their tokens, proxies and certificate authorities."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import BadUsage
from dshgate.sandbox_node.sidecar import NODE

_NPM = Path(NODE).parents[1] / "lib/node_modules/npm/bin/npm-cli.js"
_ASSIGNMENT = re.compile(r"^[ \t]*([^#;=\s]+)[ \t]*=[ \t]*(.*?)\s*$", re.MULTILINE)
_ENVIRONMENT_PREFIX = "npm_config_"


def _written(files: list[Path]) -> dict[str, str]:
    """The settings as the user wrote them, with later files and then the environment winning."""
    settings = {}
    for file in filter(Path.is_file, files):
        for key, value in _ASSIGNMENT.findall(file.read_text("utf-8-sig", "replace")):
            settings[key] = os.path.expandvars(value.strip("'\""))
    for name, value in os.environ.items():
        if name.lower().startswith(_ENVIRONMENT_PREFIX) and value:
            key = name[len(_ENVIRONMENT_PREFIX) :]
            settings[key if key.startswith("//") else key.lower().replace("_", "-")] = value
    return settings


def npm_settings(folder: Path) -> dict[str, Any]:
    """What npm would use in this folder."""
    command = [NODE, str(_NPM), "config", "list", "--json", "--logs-max=0", "--no-update-notifier"]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise BadUsage(f"npm cannot read its configuration:\n{done.stderr.strip()}")
    told: dict[str, Any] = json.loads(done.stdout)
    # npm does not print a value that holds a token or a password.
    return _written([Path(told["globalconfig"]), Path(told["userconfig"]), folder / ".npmrc"]) | told
