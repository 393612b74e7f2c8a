"""The gateway's failures. Each kind carries the exit status that the command line gives it."""


class GatewayError(Exception):
    """A failure whose message names the cause and, where there is one, the cure."""

    status = 1


class CallFailed(GatewayError):
    """The tool reported an error, ran out of time or died."""

    status = 1


class BadUsage(GatewayError):
    """Bad usage or a bad policy."""

    status = 2


class Refused(GatewayError):
    """Refused by the policy, a pin, a signature, the audit chain or the archive resolver."""

    status = 3


class LaunchFailed(GatewayError):
    """The sandbox could not be built or the plugin did not load."""

    status = 4
