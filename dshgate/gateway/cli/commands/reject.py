"""Refuse a waiting call, or a dynamic plugin's package. It needs no key, and takes back an approval.

For a package it is final: the code stops if it is running, and never runs again.

examples:
  dshgate reject 5c1f0a9e3b7d42c68e10
  dshgate reject pkg-81d4c07a55e9b3f2a6c1"""

import argparse
from contextlib import closing

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.cli.waiting import Requests


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="+", help="of a call, a package or a dynamic plugin")


def run(args: argparse.Namespace) -> int:
    with closing(Requests(policy_path(args))) as requests:
        for each in [requests.find(each) for each in args.ids]:
            console.say(f"Rejected {each.id}: {requests.reject(each)}.")
    return 0
