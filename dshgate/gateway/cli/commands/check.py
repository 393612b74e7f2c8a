"""Verify that policy, lock, store and signature agree, and print what each plugin can touch.

No plugin runs. A risk is pointed out but does not change the exit status. NO_COLOR turns colour off.

examples:
  dshgate check
  dshgate check --policy /etc/dshgate/dshgate.yaml
"""

import argparse

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.cli.progress import progress
from dshgate.gateway.cli.reviews import print_reviews
from dshgate.gateway.errors import GatewayError
from dshgate.gateway.manage.review import review_all
from dshgate.gateway.runtime.deployment import Deployment, open_deployment, read_deployment
from dshgate.gateway.state import State
from dshgate.gateway.trust.signatures import trusted_keys


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def _check_trust(deployment: Deployment) -> int:
    try:
        open_deployment(deployment.path, deployment.state)
    except GatewayError as error:
        console.warn(f"dshgate: {error}")
        return error.status
    console.say("signature: " + ("valid" if trusted_keys() else "not demanded, since no key is trusted"))
    return 0


def run(args: argparse.Namespace) -> int:
    deployment = read_deployment(policy_path(args), State.from_environment())
    with progress() as report:
        reviews = list(review_all(deployment, report))
    status = max(print_reviews(reviews), _check_trust(deployment))
    if unused := sorted(deployment.lock.plugins.keys() - deployment.policy.plugins.keys()):
        console.warn(f"The lock still pins {', '.join(unused)}; `dshgate pin` drops what the policy lacks.")
    if not status:
        console.say("The policy, the lock and the store agree.")
    return status
