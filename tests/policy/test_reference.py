"""The manual, the examples and the editors' schema, held against the models."""

import json
import re
from pathlib import Path

import jsonschema_rs
import pytest

from dshgate.gateway.cli.main import COMMANDS, run
from dshgate.policy import models
from dshgate.policy.document import as_json, read_document
from dshgate.policy.editor_schema import editor_schema
from dshgate.policy.parsing import parse_policy
from tests.support.site import REPOSITORY

SECTIONS = {
    "Top level": models.Policy,
    "A plugin": models.PluginRules,
    "Tool rules": models.ToolRule,
    "Grants": models.Grants,
    "Files": models.Files,
    "Secrets": models.SecretRule,
    "Hooks": models.HookGrant,
    "Limits": models.Limits,
    "Egress": models.EgressSettings,
    "Remote": models.RemoteSettings,
    "Dynamic": models.DynamicRules,
}
COMMANDS_PAGE = (REPOSITORY / "docs/commands.md").read_text()


def documented(heading):
    text = (REPOSITORY / "docs/policy.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)` \| *(.*?) *\|", text, re.MULTILINE))


@pytest.mark.parametrize(("heading", "model"), SECTIONS.items())
def test_the_reference_has_every_key_and_no_other(heading, model):
    inherited = models.Grants.yaml_keys() if model in (models.PluginRules, models.DynamicRules) else ()
    assert set(documented(heading)) == set(model.yaml_keys()) - set(inherited)


@pytest.mark.parametrize("heading", ["Limits", "Grants", "Remote", "Dynamic"])
def test_the_reference_gives_the_true_defaults(heading):
    defaults = {key: text.strip("`") for key, text in documented(heading).items() if text.startswith("`")}
    assert defaults and dict(SECTIONS[heading](**defaults)) == dict(SECTIONS[heading]())


def policies():
    whole = [*REPOSITORY.glob("examples/*.yaml"), *REPOSITORY.glob("dshgate/**/starter/dshgate.yaml")]
    for path in sorted([*whole, Path(__file__).with_name("fixtures") / "version1.yaml"]):
        yield pytest.param(path.read_text(), id=path.name)
    for page in sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]):
        for number, text in enumerate(re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.M | re.S)):
            if re.search(r"^(plugins|dynamic|remote|egress):", text, re.M):
                yield pytest.param(text, id=f"{page.name}-{number}")


@pytest.mark.parametrize("text", list(policies()))
def test_every_policy_shown_loads_and_fits_the_editors_schema(text):
    # A page may show only the keys that it is about.
    document = {"version": 1} | as_json(read_document(text)[0].value)
    for entry in (document.get("plugins") or {}).values():
        entry.setdefault("source", "./plugin")
    parse_policy(json.dumps(document).encode(), Path("/srv/dshgate.yaml"), Path("/home/ada"))
    jsonschema_rs.validate(editor_schema(), document)


def test_the_editors_schema_takes_short_forms_and_refuses_typos(capsys):
    assert run(["schema"]) == 0
    validator = jsonschema_rs.validator_for(json.loads(capsys.readouterr().out))

    def fits(**keys):
        return validator.is_valid({"version": 1, "plugins": {"p": {"source": "x"} | keys}})

    assert fits(exec="git", files=None, tools={"a": "ask", "b": {"timeout": 30}}, **{"with": "builtin:x"})
    assert not any(
        [fits(netwrk=[]), fits(tools={"a": "alow"}), fits(host=["promt"]), fits(limits={"ram": 1})]
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_command_with_its_options(command, capsys):
    with pytest.raises(SystemExit):
        run([command, "--help"])
    options = re.findall(r"^  (?:-\w[ A-Z]*, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    (usage,) = re.findall(rf"^\| `{command}\b([^`]*)`", COMMANDS_PAGE, re.MULTILINE)
    assert set(re.findall(r"--[\w-]+", usage)) == set(options) - {"--help", "--policy"}
