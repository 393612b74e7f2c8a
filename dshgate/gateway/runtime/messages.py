"""The values that pass between a host and the runtime."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dshgate.gateway.errors import GatewayError


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool as a host sees it. `plugin` is empty for the gateway's own."""

    name: str
    plugin: str
    description: str
    parameters: dict[str, Any]
    timeout: float


@dataclass(frozen=True, slots=True)
class Command:
    """A plugin's slash command."""

    name: str
    plugin: str
    description: str


@dataclass(frozen=True, slots=True)
class Denial:
    """Something that a plugin or a call tried, and the YAML that would allow it."""

    kind: str
    target: str
    grant: str


@dataclass(frozen=True, slots=True)
class PluginStatus:
    """`state` is ready, running, unpinned or failed; `status` is the exit status that it earns."""

    name: str
    state: str
    reason: str = ""
    status: int = 0


@dataclass(frozen=True, slots=True)
class Question:
    """A call that waits for a person. `reason` is a plugin's text, unless the policy itself asks."""

    plugin: str
    tool: str
    arguments: Mapping[str, Any]
    reason: str


@dataclass(frozen=True, slots=True)
class Caller:
    """Who makes a call: the host's name, its way to ask a person, and vault values in the arguments."""

    host: str
    ask: Callable[[Question], Awaitable[bool]] | None = None
    vault: Mapping[str, str] = field(default_factory=dict)  # "@{alias}" to the value that replaced it


@dataclass(slots=True)
class CallResult:
    """`content` holds MCP-shaped text and image blocks; `status` is the command line's exit status."""

    content: list[dict[str, Any]]
    status: int = 0
    denials: Sequence[Denial] = ()

    @classmethod
    def of_text(cls, text: str, status: int = 0) -> "CallResult":
        return cls([{"type": "text", "text": text}], status)

    @classmethod
    def of_error(cls, error: GatewayError) -> "CallResult":
        return cls.of_text(str(error), error.status)

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def text(self) -> str:
        return "\n".join(block["text"] for block in self.content if block["type"] == "text")

    @property
    def advice(self) -> str:
        """The denials in words, to show beside the result. Empty when there are none."""
        return "\n".join(
            f"dshgate denied {denial.kind} {denial.target}."
            + (f" The deployer can allow it in the policy:\n{denial.grant.rstrip()}" if denial.grant else "")
            for denial in self.denials
        )


@dataclass(frozen=True, slots=True)
class OwnTool:
    """One of the gateway's own tools. `run` gets arguments that fit the tool's schema."""

    tool: Tool
    run: Callable[[dict[str, Any], Caller], Awaitable[CallResult]]
