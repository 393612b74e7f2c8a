"""The pinned skills that the policy lets reach a host. They are text from the lock: no plugin runs."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dshgate.gateway.errors import CallFailed
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.messages import Caller, CallResult, OwnTool, Tool
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.lock import stale_reason

DESCRIPTION_CHARACTERS = 500

_TOOL = Tool(
    name="dshgate_skill",
    plugin="",
    description="Read a skill: instructions that a dsh plugin gives for some task. With no name, list them.",
    parameters={
        "type": "object",
        "properties": {"name": {"type": "string", "description": "A name from the list."}},
    },
    timeout=10.0,
)


@dataclass(frozen=True, slots=True)
class Skill:
    """`name` is safe as a folder's name and unlike any other skill's; `title` is what its plugin calls it."""

    name: str
    plugin: str
    description: str
    content: str
    title: str


def granted_skills(deployment: Deployment) -> list[Skill]:
    skills = {}
    for plugin, rules in deployment.policy.plugins.items():
        pin = deployment.lock.plugins.get(plugin)
        if pin is None or "skills" not in rules.host or stale_reason(pin, rules):
            continue
        for pinned in pin.skills:
            name = _unique_name(plugin, pinned.name)
            description = clipped(visible(" ".join(pinned.description.split())), DESCRIPTION_CHARACTERS)
            content = visible(pinned.content.replace("\r\n", "\n"), keep="\n\t")
            skills[name] = Skill(name, plugin, description, content, pinned.name)
    return list(skills.values())


def _unique_name(plugin: str, title: str) -> str:
    """Two skills of one name crash HologramAgent, and titles are chosen by plugins: hence the digest."""
    words = re.sub(r"[^a-z0-9]+", "-", title.lower())[:40].strip("-") or "skill"
    return f"dsh-{words}-{hashlib.sha256(f'{plugin}/{title}'.encode()).hexdigest()[:16]}"


def skill_tool(deployment: Callable[[], Deployment]) -> OwnTool:
    async def run(arguments: dict[str, Any], _: Caller) -> CallResult:
        skills = granted_skills(deployment())
        if not (wanted := arguments.get("name")):
            return CallResult.of_text(_listing(skills))
        found = [s for s in skills if s.name == wanted] or [s for s in skills if s.title == wanted]
        if len(found) == 1:
            return CallResult.of_text(f"A skill from the plugin {found[0].plugin}:\n\n{found[0].content}")
        problem = (
            f"{'Several skills are' if found else 'No skill is'} called {clipped(visible(wanted), 100)}."
        )
        return CallResult.of_error(CallFailed(f"{problem}\n{_listing(found or skills)}"))

    return OwnTool(_TOOL, run)


def _listing(skills: list[Skill]) -> str:
    lines = [f"- {skill.name} (from {skill.plugin}): {skill.description}" for skill in skills]
    return "\n".join(lines) or "No plugin has a skill and the grant `host: [skills]`."
