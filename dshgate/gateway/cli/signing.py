"""The deployer's private key, for the commands that take --key."""

import getpass
import os
from pathlib import Path

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.state import State
from dshgate.gateway.trust.keys import load_private_key
from dshgate.gateway.trust.signatures import Signer


def ask_passphrase(prompt: str) -> bytes:
    try:
        return getpass.getpass(prompt).encode()
    except EOFError:
        raise BadUsage("a passphrase is needed, and none was given") from None


def open_key(file: str) -> tuple[Signer, bytes]:
    """What signs with the key, and its public half."""
    key = load_private_key(Path(file).expanduser(), lambda: ask_passphrase(f"Passphrase of {file}: "))
    return key.sign, key.public_key().public_bytes_raw()


def owners_state() -> State:
    """The state folder. Root, who may hold the key for another user's gateway, becomes that user first:
    the gateway must be able to read what is written there, and its links must not lead root elsewhere."""
    state = State.from_environment()
    if os.geteuid() == 0 and state.root.exists() and (owner := state.root.stat()).st_uid != 0:
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)
    return state
