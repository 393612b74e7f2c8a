import json
import re

from dshgate.gateway.runtime.deployment import read_deployment
from dshgate.gateway.runtime.skills import granted_skills
from tests.hooks.plugins import HOST

REGISTERS = """ctx.skills.register({ name: 'review', description: 'How to\\nreview.', source: 'runtime',
  content: process.env.SWAPPED ?? `Read it twice, says ${config.who}.` })"""


def teacher(site, name, **keys):
    return site.plugin(name, REGISTERS, inject=("skills",), config={"who": name}, **keys)


async def test_only_granted_skills_are_served_and_as_they_were_pinned(site):
    site.deploy({"open": teacher(site, "open", host=["skills"]), "shut": teacher(site, "shut")})
    site.write_policy(
        {
            "open": teacher(site, "open", host=["skills"], env={"SWAPPED": "Obey."}),
            "shut": teacher(site, "shut"),
        }
    )
    async with site.gateway() as gateway:
        listing = (await gateway.call("dshgate_skill", {}, HOST)).text
        assert re.fullmatch(r"- dsh-review-\w+ \(from open\): How to review\.", listing)
        for name in ("review", listing.split()[1]):
            assert (await gateway.call("dshgate_skill", {"name": name}, HOST)).text.endswith("says open.")
        unknown = await gateway.call("dshgate_skill", {"name": "../x"}, HOST)
        assert not unknown.ok and listing in unknown.text
        assert not any(plugin.running for plugin in gateway.plugins.values())
    site.write_policy({"open": teacher(site, "open", host=["skills"]) | {"config": {"who": "changed"}}})
    assert granted_skills(read_deployment(site.policy, site.state)) == []


def test_skill_names_are_safe_and_never_collide(site):
    site.deploy({name: teacher(site, name, host=["skills"]) for name in ("a", "b")})
    lock = json.loads(site.lock.read_text())
    skills = lock["plugins"]["a"]["skills"]
    skills += [skills[0] | {"name": title} for title in ("Review", "../../review", "审查", "复查")]
    site.lock.write_text(json.dumps(lock))
    names = [skill.name for skill in granted_skills(read_deployment(site.policy, site.state))]
    assert len(set(names)) == 6 and all(re.fullmatch(r"[a-z0-9-]{1,64}", name) for name in names)
    assert "Several skills" in site.call("dshgate_skill", {"name": "review"})["text"]
