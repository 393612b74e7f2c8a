"""Build a real jail, start the sidecar in it, and name the cure for whatever is missing.

It needs no policy. Run it as the user, and in the container or service, that will run dshgate.
"""

import argparse
import asyncio

from dshgate.gateway.cli import console
from dshgate.gateway.errors import LaunchFailed
from dshgate.gateway.manage.diagnosis import diagnose
from dshgate.gateway.state import State


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    findings = asyncio.run(diagnose(State.from_environment()))
    for finding in findings:
        console.say(f"{'ok     ' if finding.ok else 'MISSING'} {finding.subject}: {finding.detail}")
    if all(finding.ok for finding in findings):
        return 0
    console.warn("dshgate: no plugin can run here until that is cured")
    return LaunchFailed.status
