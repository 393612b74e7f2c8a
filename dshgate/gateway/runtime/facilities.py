"""What all the plugins of one gateway share."""

import resource
from collections.abc import Callable

from dshgate.gateway.egress.client import Egress
from dshgate.gateway.packages.store import Store
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.trust.audit import Audit


class Facilities:
    """`echo`, if set, is given each plugin's name and each line of its output."""

    def __init__(self, deployment: Deployment) -> None:
        ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))  # about ten for each sandbox
        self.deployment = deployment
        self.store = Store(deployment.state)
        self.audit = Audit(deployment.state, deployment.path)
        self.egress = Egress(deployment.policy.egress, self.audit)
        self.echo: Callable[[str, str], None] | None = None

    async def close(self) -> None:
        await self.egress.close()
        self.audit.close()
