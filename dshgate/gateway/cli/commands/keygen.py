"""Make an Ed25519 key pair: FILE, which signs, and FILE.pub, which gateways trust.

examples:
  dshgate keygen ~/keys/deploy --passphrase
  sudo install -D -m 644 ~/keys/deploy.pub /etc/dshgate/trusted/deploy.pub"""

import argparse
import os
import shlex
from pathlib import Path

from dshgate.gateway.cli import console
from dshgate.gateway.cli.signing import ask_passphrase
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.files import write_atomically
from dshgate.gateway.trust.keys import generate_pair, parse_public_key
from dshgate.gateway.trust.signatures import SYSTEM_TRUST, fingerprint


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="where the private key goes")
    parser.add_argument("--passphrase", action="store_true", help="ask for one, and encrypt the key with it")


def run(args: argparse.Namespace) -> int:
    private = Path(args.file).expanduser().absolute()
    public = Path(f"{private}.pub")
    for path in filter(os.path.lexists, (private, public)):
        raise BadUsage(f"{path} exists, and a key is never overwritten; choose another name")
    private_pem, public_pem = generate_pair(_new_passphrase() if args.passphrase else b"")
    private.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(private, private_pem, 0o600)
    write_atomically(public, public_pem)
    install = shlex.join(["install", "-D", "-m", "644", str(public), str(SYSTEM_TRUST / public.name)])
    console.say(
        f"Made the key {fingerprint(parse_public_key(public_pem, str(public)))}: {private} and {public}"
    )
    console.warn(f"Keep {private} where the model cannot read it. To trust it here:\n  sudo {install}")
    return 0


def _new_passphrase() -> bytes:
    passphrase = ask_passphrase("New passphrase: ")
    if not passphrase or passphrase != ask_passphrase("Once more: "):
        raise BadUsage("the passphrases are empty or differ; no key was made")
    return passphrase
