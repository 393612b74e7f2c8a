"""Which keys are trusted, and the one Ed25519 signature over a policy and its lock.

A public key is its 32 raw bytes. `keys.py` brings in cryptography, so it is imported only once there is one.
"""

import json
import os
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path

from dshgate.gateway.errors import Refused

SYSTEM_TRUST = Path("/etc/dshgate/trusted")
VERSION = 1
_RAW_KEY_BYTES = 32
_CURE = "review them, then run `dshgate sign --key FILE`"

Signer = Callable[[bytes], bytes]


def key_paths() -> list[Path]:
    """The files and folders that hold trust, whether or not they exist."""
    named = os.environ.get("DSHGATE_TRUST")
    return [SYSTEM_TRUST, *([Path(named).expanduser().absolute()] if named else [])]


def trusted_keys(extra: Sequence[bytes] = ()) -> list[bytes]:
    """`extra` holds raw or PEM keys. Trust that cannot be read is refused, never taken for no trust."""
    found = {f"key {number} of the bundle": key for number, key in enumerate(extra, 1)}
    for place in key_paths():
        try:
            found |= {str(path): path.read_bytes() for path in _key_files(place)}
        except OSError as error:
            raise Refused(f"cannot read the trusted keys at {error.filename}: {error.strerror}") from None
    return list(dict.fromkeys(_raw(key, origin) for origin, key in found.items()))


def _key_files(place: Path) -> list[Path]:
    optional = place == SYSTEM_TRUST
    if optional and not place.exists() and not place.is_symlink():
        return []
    if not place.is_dir():
        return [place]
    entries = sorted(place.iterdir())
    files = [path for path in entries if path.suffix == ".pub"]
    if not files and (entries or not optional):
        raise Refused(f"{place} should hold the trusted keys, but has no file named *.pub")
    return files


def _raw(key: bytes, origin: str) -> bytes:
    if len(key) == _RAW_KEY_BYTES:
        return key
    from dshgate.gateway.trust.keys import parse_public_key

    return parse_public_key(key, origin)


def fingerprint(key: bytes) -> str:
    return sha256(key).hexdigest()[:16]


def signature_path(policy: Path) -> Path:
    return policy.with_suffix(".sig")


def _message(purpose: str, statement: dict[str, object]) -> bytes:
    """The purpose is signed too, so that a signature made for one use serves no other."""
    return f"dshgate {purpose}\n{json.dumps(statement, sort_keys=True)}".encode()


def signed(purpose: str, statement: dict[str, object], signer: Signer) -> dict[str, object]:
    return statement | {"signature": signer(_message(purpose, statement)).hex()}


def is_signed(purpose: str, document: dict[str, object], keys: Sequence[bytes]) -> bool:
    from dshgate.gateway.trust.keys import verifies

    statement = dict(document)
    try:
        signature = bytes.fromhex(str(statement.pop("signature", "")))
    except ValueError:
        return False
    return any(verifies(key, signature, _message(purpose, statement)) for key in keys)


def _digests(policy_bytes: bytes, lock_bytes: bytes) -> dict[str, object]:
    return {"policy": sha256(policy_bytes).hexdigest(), "lock": sha256(lock_bytes).hexdigest()}


def sign(policy_bytes: bytes, lock_bytes: bytes, signer: Signer) -> bytes:
    """The content of the signature file."""
    document = signed("deployment", {"version": VERSION, **_digests(policy_bytes, lock_bytes)}, signer)
    return json.dumps(document, indent=2).encode() + b"\n"


def verify(policy: Path, policy_bytes: bytes, lock_bytes: bytes, keys: Sequence[bytes]) -> None:
    """Takes the bytes that the caller goes on to use, so that no file can change after the check."""
    if not keys:
        return
    path = signature_path(policy)
    try:
        document = dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise Refused(f"a key is trusted, but {policy} and its lock have no signature; {_CURE}") from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise Refused(f"the signature {path} of the policy and lock is unreadable: {error}") from None
    if document.get("version") != VERSION:
        raise Refused(f"the signature {path} is not of version {VERSION}, the one that this release reads")
    if not is_signed("deployment", document, keys):
        trusted = ", ".join(map(fingerprint, keys))
        raise Refused(f"the signature {path} was altered, or not made by a trusted key (trusted: {trusted})")
    digests = _digests(policy_bytes, lock_bytes)
    if changed := [name for name, digest in digests.items() if document.get(name) != digest]:
        what = " and the ".join(changed)
        raise Refused(f"the {what} changed since the signature {path} was made; {_CURE}")
