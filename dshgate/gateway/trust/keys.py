"""Ed25519 keys in PEM files, as `openssl genpkey -algorithm ed25519` also writes them."""

from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from dshgate.gateway.errors import BadUsage, Refused


def generate_pair(passphrase: bytes) -> tuple[bytes, bytes]:
    """The private and the public file's content."""
    key = Ed25519PrivateKey.generate()
    cover = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, cover),
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo),
    )


def parse_public_key(pem: bytes, origin: str) -> bytes:
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise Refused(
            f"{origin} is not an Ed25519 public key; trust the FILE.pub that `dshgate keygen` wrote"
        )
    return key.public_bytes_raw()


def load_private_key(path: Path, ask_passphrase: Callable[[], bytes]) -> Ed25519PrivateKey:
    pem = path.read_bytes()
    encrypted = b"ENCRYPTED PRIVATE KEY" in pem
    try:
        key = serialization.load_pem_private_key(pem, ask_passphrase() if encrypted else None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if key is None and encrypted:
        raise Refused(f"that is not the passphrase of {path}")
    if not isinstance(key, Ed25519PrivateKey):
        raise BadUsage(f"{path} is not an Ed25519 private key; give the FILE that `dshgate keygen` wrote")
    return key


def verifies(key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, message)
    except InvalidSignature:
        return False
    return True
