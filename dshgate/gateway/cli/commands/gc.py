"""Drop the store's entries that no recorded lock, previous pin or running gateway uses.

It covers every policy recorded in the state folder, and touches no plugin's home.

examples:
  dshgate remove notes && dshgate gc
"""

import argparse

from dshgate.gateway.cli import console
from dshgate.gateway.manage.collecting import collect
from dshgate.gateway.state import State
from dshgate.policy.quantities import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(args: argparse.Namespace) -> int:
    entries, size = collect(State.from_environment())
    console.say(f"Freed {entries} {'entry' if entries == 1 else 'entries'}, {format_size(size)}")
    return 0
