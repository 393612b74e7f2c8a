"""Sign the policy and the lock together, as they are now. Read them first: this vouches for every line.

examples:
  dshgate check && dshgate sign --key ~/keys/deploy"""

import argparse
from contextlib import closing

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.cli.signing import open_key, owners_state
from dshgate.gateway.files import write_atomically
from dshgate.gateway.runtime.deployment import parse
from dshgate.gateway.trust import signatures
from dshgate.gateway.trust.audit import Audit
from dshgate.gateway.trust.lock import Lock, lock_path, parse_lock, stale_reason


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", metavar="FILE", required=True, help="the private key from `dshgate keygen`")


def run(args: argparse.Namespace) -> int:
    path = policy_path(args)
    # Read before the passphrase is asked for, so that an edit made meanwhile is not signed.
    policy_bytes = path.read_bytes()
    lock_bytes = lock_path(path).read_bytes() if lock_path(path).exists() else b""
    policy = parse(policy_bytes, path)
    lock = parse_lock(lock_bytes, lock_path(path)) if lock_bytes else Lock()
    trusted = signatures.trusted_keys()
    signer, public = open_key(args.key)
    write_atomically(signatures.signature_path(path), signatures.sign(policy_bytes, lock_bytes, signer))
    key = signatures.fingerprint(public)
    with closing(Audit(owners_state(), path)) as audit:
        audit.record("sign", key=key)
    console.say(f"Signed {path} and its lock with the key {key}: {signatures.signature_path(path)}")
    for name, rules in policy.plugins.items():
        if reason := stale_reason(lock.plugins.get(name), rules):
            console.warn(f"{name} will not run: {reason}; then sign again")
    if public not in trusted:
        places = f"{signatures.SYSTEM_TRUST}, $DSHGATE_TRUST or the bundle"
        console.warn(f"This key is not trusted here. It counts where {args.key}.pub is in {places}.")
    return 0
