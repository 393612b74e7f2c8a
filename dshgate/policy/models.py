"""The policy's format. An attribute is its YAML key; whatever is absent or emptied grants nothing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from dshgate.policy import values as v
from dshgate.policy.quantities import GIB, MIB
from dshgate.policy.quantities import Rate as Rate

Action = Literal["allow", "deny", "ask"]

_SOURCE = "A folder, an archive, or profile:, builtin:, npm:, github: or https:."
_SHA256 = "A remote source's hash: of the archive, or for github: of the tree."


def _key(default: Any, description: str, **options: Any) -> Any:
    """A key's default, and the sentence that editors show for it."""
    if callable(default):
        return Field(default_factory=default, description=description, **options)
    return Field(default, description=description, **options)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        data = cls._expand(data)
        if not isinstance(data, dict):
            return data
        # An unknown key stays, to be reported; an empty config stays, since plugins can tell it from none.
        return {
            key: value
            for key, value in data.items()
            if not _is_empty(value) or key not in cls.yaml_keys() or (key, value) == ("config", {})
        }

    @classmethod
    def _expand(cls, data: Any) -> Any:
        """The mapping that a short form stands for."""
        return {} if _is_empty(data) else data

    @classmethod
    def yaml_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]


class Files(Section):
    read: v.Many[v.HostPath] = _key((), "Files and folders that it can read.")
    write: v.Many[v.HostPath] = _key((), "Files and folders that it can read and write.")


class SecretRule(Section):
    from_env: v.VariableName | None = _key(None, "The gateway's variable that holds the value.")
    from_file: v.SecretFile | None = _key(None, "The file that holds the value; only its owner may read it.")
    hosts: v.Many[v.Host] = _key((), "The hosts for which the placeholder is filled in.")
    header: v.HeaderName | None = _key(None, "The header in which it is filled in; default Authorization.")
    query: v.Text | None = _key(None, "The query parameter in which it is filled in.")
    reveal: bool = _key(False, "Hand the plugin the value itself.")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.from_env is None) == (self.from_file is None):
            raise ValueError("a secret needs exactly one of `from_env` and `from_file`")
        if self.header and self.query:
            raise ValueError("a secret is filled in at one place: give `header` or `query`, not both")
        if not self.hosts and not self.reveal:
            raise ValueError("a secret needs `hosts` to be filled in for, or `reveal: true`")
        return self


class HookGrant(Section):
    tools: v.Many[v.ToolPattern] = _key((), "The calls, beyond its own, that its hooks see.")
    may: v.Many[Literal["deny", "rewrite"]] = _key((), "What its hooks may do beyond watching.")


class Limits(Section):
    memory: v.Memory = _key(512 * MIB, "Resident memory of the whole sandbox.")
    timeout: v.Seconds = _key(55.0, "Time for one call.")
    processes: v.Count = _key(128, "Processes and threads together.")
    open_files: v.Count = _key(1024, "Open descriptors of each process.")
    disk: v.Size = _key(GIB, "Its HOME and /tmp together, and each file in a write grant.")
    result: v.Size = _key(MIB, "One call's result.")
    idle: v.SecondsOrNever = _key(None, "Stop the sandbox after this long unused, or never.")


class Grants(Section):
    files: Files = _key(Files.model_construct(), "What it can read and write.")
    home: dict[v.PathInHome, v.HostPath] = _key(dict, "Files placed, read-only, in its HOME.")
    network: v.Many[v.Host] = _key((), "Hosts that it can reach, as NAME, *.NAME, ADDRESS:PORT or public.")
    listen: v.Many[v.Port] = _key((), "Ports of its own that the machine can reach, as ADDRESS:PORT.")
    exec: v.Many[v.Program] = _key((), "Programs that it can start.")
    env: dict[v.VariableName, v.EnvValue] = _key(dict, "Environment variables, with their values.")
    secrets: dict[v.VariableName, SecretRule] = _key(dict, "Secrets, which it sees as placeholders.")
    hooks: HookGrant = _key(HookGrant.model_construct(), "Its reach over other calls.")
    host: v.Many[Literal["prompt", "skills", "events", "vault"]] = _key((), "Its reach into the host.")
    on_ask: Action = _key("ask", "What happens when the plugin asks for approval.")
    limits: Limits = _key(Limits.model_construct(), "The most that it can use.")

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if both := self.env.keys() & self.secrets.keys():
            raise ValueError(f"{', '.join(sorted(both))} is under both `env` and `secrets`")
        return self


class ToolRule(Section):
    action: Action = _key("allow", "Whether a call runs, is refused or waits for a person.")
    args: dict[v.Text, v.ArgumentSchema] = _key(dict, "A JSON Schema for each argument.")
    rate: v.CallRate | None = _key(None, "The most calls in a span of time, like 30/min.")
    timeout: v.Seconds | None = _key(None, "Time for one call, in place of limits.timeout.")

    @classmethod
    def _expand(cls, data: Any) -> Any:
        if isinstance(data, str) and data:
            return {"action": data}
        emptied = _is_empty(data) or (isinstance(data, dict) and _is_empty(data.get("action", "allow")))
        return (data or {}) | {"action": "deny"} if emptied else data


class Row(Section):
    config: v.JsonObject | None = _key(None, "The row's config.")
    disabled: v.Condition | None = _key(None, "Whether the row is left out.")


# A row is checked as a model, and kept as the plain JSON that the sidecar and the lock take.
if TYPE_CHECKING:
    RowData = dict[str, Any]
else:
    RowData = Annotated[Row, AfterValidator(lambda row: {k: value for k, value in row if value is not None})]


class Package(Section):
    source: v.Text = _key(..., _SOURCE)
    sha256: v.Sha256 | None = _key(None, _SHA256)

    @classmethod
    def _expand(cls, data: Any) -> Any:
        return {"source": data} if isinstance(data, str) else super()._expand(data)


class PluginRules(Grants):
    source: v.Text = _key(..., _SOURCE)
    sha256: v.Sha256 | None = _key(None, _SHA256)
    with_: v.Many[Package] = _key((), "More packages in the same sandbox.", alias="with")
    config: v.JsonObject | None = _key(None, "The plugin's own Config, laid over its first row.")
    rows: dict[v.Text, RowData] = _key(dict, "Config or disabled, for any row by its id.")
    settings: dict[v.Text, v.JsonObject] = _key(dict, "What dsh's settings page would hold.")
    prefix: v.Prefix = _key("", "Put before its tools' names.")
    tools: dict[v.ToolPattern, ToolRule] = _key(dict, "A rule for each tool or pattern; no match is deny.")
    start: Literal["auto", "eager"] = _key("auto", "Start at first use where possible, or with the host.")

    @property
    def packages(self) -> tuple[Package, ...]:
        """The source, then `with`."""
        return (Package.model_construct(source=self.source, sha256=self.sha256), *self.with_)


class DynamicRules(Grants):
    enabled: bool = _key(False, "Let the model write plugins, within these grants.")


class EgressSettings(Section):
    proxy: v.ProxyUrl | None = _key(None, "An upstream proxy, or none; default $HTTPS_PROXY.")
    ca_file: v.HostPath | None = _key(None, "More certificate authorities to trust.")
    fake_ip: v.Many[v.AddressRange] = _key((), "Ranges that a VPN answers granted names with.")


class RemoteSettings(Section):
    enabled: bool = _key(False, "Allow npm:, github: and https: sources.")
    registry: v.Url | None = _key(None, "The npm registry; default the one that npm is set to.")


class Policy(Section):
    version: v.Version = _key(..., "The format's version: 1.")
    workspace: v.HostPath = _key(Path(), "The tools' cwd; it grants nothing.", validate_default=True)
    plugins: dict[v.PluginName, PluginRules] = _key(dict, "The plugins, by name.")
    egress: EgressSettings = _key(EgressSettings.model_construct(), "How the gateway reaches the network.")
    remote: RemoteSettings = _key(RemoteSettings.model_construct(), "Installing from the network.")
    dynamic: DynamicRules = _key(DynamicRules.model_construct(), "Plugins that the model writes.")
