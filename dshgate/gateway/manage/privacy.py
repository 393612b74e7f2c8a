"""What a deployer may keep inside a plugin's source folder, and the plugin must not get with its code."""

from functools import lru_cache
from pathlib import Path

from dshgate.gateway.egress.secrets import secret_path
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.trust.lock import lock_path
from dshgate.gateway.trust.signatures import signature_path


@lru_cache(1)  # it is asked for each plugin, and reads them all
def private_paths(deployment: Deployment) -> tuple[Path, ...]:
    path, policy = deployment.path, deployment.policy
    rules = (
        rule for grants in (*policy.plugins.values(), policy.dynamic) for rule in grants.secrets.values()
    )
    secrets = filter(None, map(secret_path, rules))
    return tuple(dict.fromkeys((path, lock_path(path), signature_path(path), policy.workspace, *secrets)))
