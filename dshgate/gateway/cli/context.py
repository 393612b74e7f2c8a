"""Which policy and which state folder a command works on."""

import argparse
import os
from pathlib import Path

from dshgate.gateway.errors import BadUsage

POLICY_NAME = "dshgate.yaml"


def policy_path(args: argparse.Namespace) -> Path:
    """The real path of the policy: --policy, then $DSHGATE_POLICY, then the current folder."""
    path = Path(args.policy or os.environ.get("DSHGATE_POLICY") or POLICY_NAME).expanduser().resolve()
    if path.is_dir():
        path = (path / POLICY_NAME).resolve()
    if not path.exists():
        raise BadUsage(f"there is no policy at {path}; run `dshgate init`, or name one with --policy")
    return path
