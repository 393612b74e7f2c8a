"""Build the plugin that connects HologramAgent to this policy.

The bundle records this interpreter, the policy's path, the state folder, `~`, PATH and the trusted keys, so
it needs nothing from HologramAgent's environment. Edits to the policy take effect without a new bundle.

examples:
  dshgate bundle
  dshgate bundle -o /var/lib/hologram/dshplgadapter_bundle.hmap
"""

import argparse
from pathlib import Path

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.errors import BadUsage, Refused
from dshgate.gateway.files import write_atomically
from dshgate.gateway.hosts.hologram import bundle, unit
from dshgate.gateway.hosts.hologram.record import NAME
from dshgate.gateway.runtime.deployment import Deployment, open_deployment
from dshgate.gateway.state import State
from dshgate.gateway.trust.lock import stale_reason

FILE_NAME = f"{NAME}_bundle.hmap"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", default=FILE_NAME, help=f"default: ./{FILE_NAME}")


def run(args: argparse.Namespace) -> int:
    deployment = open_deployment(policy_path(args), State.from_environment())
    output = Path(args.output).expanduser().absolute()
    if output.is_dir():
        output /= FILE_NAME
    if not output.parent.is_dir():
        raise BadUsage(f"there is no folder {output.parent} to write the bundle in")
    write_atomically(output, bundle.build(deployment))
    console.say(str(output))
    console.warn("Install it with HologramAgent's `plugin_install` tool, then run its `plgreload`.")
    if unit.hides(output):
        console.warn(
            "Its stock systemd unit cannot see that folder: copy the file to /var/lib/hologram first."
        )
    _warn_of_unit(deployment)
    return _warn_of_unpinned(deployment)


def _warn_of_unit(deployment: Deployment) -> None:
    unmet = unit.unmet(bundle.needs(deployment))
    if unmet:
        console.warn("\nUnder HologramAgent's stock systemd unit:")
    for need in unmet:
        console.warn(f"  {need.path} is {need.trouble} ({need.purpose})")
    processes = sum(grants.limits.processes for grants in bundle.all_grants(deployment).values())
    if cure := unit.drop_in(unmet, processes):
        console.warn(
            f"\nIf it runs as that service, save this as {unit.DROP_IN},\n"
            f"then run `systemctl daemon-reload && systemctl restart hologramagent`:\n\n{cure}\n"
        )


def _warn_of_unpinned(deployment: Deployment) -> int:
    status = 0
    for name, rules in deployment.policy.plugins.items():
        if reason := stale_reason(deployment.lock.plugins.get(name), rules):
            console.warn(f"dshgate: {name} will offer no tools or skills: {reason}")
            status = Refused.status
    return status
