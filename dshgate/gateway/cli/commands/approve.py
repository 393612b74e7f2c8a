"""Show a waiting call or a dynamic plugin's source, and let it run. With no ID, list what waits.

On a terminal it asks first. Once a key is trusted, it needs --key.

examples:
  dshgate approve
  dshgate approve 5c1f0a9e3b7d42c68e10 --key ~/keys/deploy
  dshgate approve pkg-81d4c07a55e9b3f2a6c1 --always"""

import argparse
import sys
from contextlib import closing

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.cli.signing import open_key
from dshgate.gateway.cli.waiting import Requests, headline, in_full
from dshgate.gateway.errors import BadUsage, Refused
from dshgate.gateway.runtime.approvals import WaitingCall
from dshgate.gateway.trust.signatures import Signer, trusted_keys


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="*", help="of a call, a package or a dynamic plugin")
    parser.add_argument(
        "--always", action="store_true", help="cover the dynamic plugin's future versions too"
    )
    parser.add_argument("--key", metavar="FILE", help="the private key that signs the approval")
    parser.add_argument("--dry-run", action="store_true", help="only show it")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")


def run(args: argparse.Namespace) -> int:
    signer = _signer(args.key) if args.key else None
    with closing(Requests(policy_path(args))) as requests:
        if not args.ids:
            console.say("\n".join(map(headline, requests.waiting())) or "Nothing waits for approval.")
            return 0
        chosen = [requests.find(each) for each in args.ids]
        if args.always and any(isinstance(each, WaitingCall) for each in chosen):
            raise BadUsage(
                "--always is for dynamic plugins; for a call, set `allow` or `on_ask` in the policy"
            )
        console.say("\n\n".join(map(in_full, chosen)))
        if args.dry_run:
            return 0
        if not args.key and any(map(requests.needs_key, chosen)):
            raise Refused("a key is trusted, so an approval must be signed: add --key FILE")
        if sys.stdin.isatty() and not args.yes and not _confirmed():
            raise Refused("nothing was approved")
        for each in chosen:
            console.say(f"Approved {each.id}: {requests.approve(each, signer, always=args.always)}.")
    return 0


def _confirmed() -> bool:
    console.warn("Approve? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _signer(file: str) -> Signer:
    signer, public = open_key(file)
    if (trusted := trusted_keys()) and public not in trusted:
        raise Refused(f"{file} is not a trusted key, so gateways would ignore its approval")
    return signer
