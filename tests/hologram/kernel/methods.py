"""What a plugin may ask of the kernel."""

import re
import threading

from tests.hologram.kernel.region import PLUGIN
from tests.hologram.kernel.wire import Refusal, Violation, strict_json

REFERENCE = re.compile(r"@\{([A-Za-z0-9_]{1,64})\}")
DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
CAPABILITIES = {
    "io.inject": "io",
    "events.": "events",
    "plugin.": "plugin_mgr",
    "settings.getCore": "settings_cross",
    "settings.getPlugin": "settings_cross",
    "llm.": "llm",
    "memory.": "memory",
}


def tool_timeout(definition):
    parts = DURATION.findall(definition.get("timeout", ""))
    seconds = sum(float(count) * {"ms": 0.001, "s": 1, "m": 60, "h": 3600}[unit] for count, unit in parts)
    return min(seconds or 60, 600)


class Methods:
    """`tool.register` is served by `on_tool_register`, and so on."""

    def serve(self, method, params):
        needed = next((group for prefix, group in CAPABILITIES.items() if method.startswith(prefix)), None)
        declared = self.manifest.get("capabilities")
        if needed and declared and needed not in declared:
            raise Refusal(f"{method} needs the capability {needed}")
        handler = getattr(self, "on_" + method.replace(".", "_"), None)
        if handler is None or method.startswith(self.lacks):
            raise Refusal(f"unknown method {method}")
        return None if method.startswith(self.voids) else handler(params)

    def on_tool_register(self, params):
        name, definition = params["name"], params["def"]
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
            raise Violation(f"the tool name {name!r} would make the provider reject every request")
        if definition["name"] != name:
            raise Violation(f"{name} is defined as {definition['name']}")
        if definition["parameters"].get("type") != "object":
            raise Violation(f"the parameters of {name} are no object schema")
        if DURATION.sub("", definition.get("timeout", "")):
            raise Violation(f"{definition['timeout']!r} is no Go duration")
        if name in self.builtin or self.tools.setdefault(name, definition) is not definition:
            raise Refusal(f"the name {name} is taken")

    def on_stage_register(self, params):
        self.stages.append((params["stage"], params.get("scope", "global")))

    def on_stage_lock(self, _):
        self.stagehand.lock("plugin")

    def on_stage_unlock(self, _):
        self.stagehand.unlock("plugin")

    def on_arena_alloc(self, params):
        return {"ref": self.arena.reference(self.arena.allocate(params["size"], PLUGIN))}

    def on_arena_free(self, params):
        block, _ = self.arena.resolve(params["ref"])
        if block.owner != PLUGIN:
            raise Violation("the plugin freed a block of the kernel's")
        self.arena.free(block)

    def on_io_setToolBlocks(self, params):
        shared = params.get("blocks_ref")
        self.media = strict_json(self.arena.resolve(shared)[1]) if shared else params["blocks"]

    def on_lifecycle_autoRestart(self, params):
        if self.starting:
            self.auto_restart = params["enabled"]

    def on_plugin_reloadOne(self, params):
        """Never answered: the plugin is stopped first."""
        if self.starting or params["name"] != self.manifest["name"]:
            raise Violation("a reload during plugin.start, or of another plugin")
        self.background.append(threading.Thread(target=self.reload, daemon=True))
        self.background[-1].start()
        return NotImplemented

    def on_settings_dataDir(self, _):
        folder = self.data / "plugin_data" / self.manifest["name"]
        folder.mkdir(0o755, parents=True, exist_ok=True)
        return {"dir": str(folder)}

    def on_settings_registerDef(self, params):
        self.settings = self.settings or {}
        self.settings.setdefault(params["def"]["key"], str(params["def"].get("default", "")))

    def on_settings_set(self, params):
        if self.settings is None:
            raise Refusal("no such table")
        value = params["value"]
        self.settings[params["key"]] = str(value).lower() if isinstance(value, bool) else str(value)

    def on_settings_get(self, params):
        if params["key"] not in (self.settings or {}):
            raise Refusal("no such key")
        return {"value": self.settings[params["key"]]}

    def on_settings_getCore(self, params):
        return self.on_settings_getPlugin(params | {"plugin": "core"})

    def on_settings_getPlugin(self, params):
        if (key := (params["plugin"], params["key"])) not in self.foreign_settings:
            raise Refusal("no such key")
        return {"value": self.foreign_settings[key]}

    def on_secrets_available(self, _):
        return {"available": True}

    def on_secrets_list(self, _):
        return {"infos": [{"alias": alias, "source": "submitted"} for alias in self.vault]}

    def on_secrets_fill(self, params):
        aliases = [alias for alias in REFERENCE.findall(params["text"]) if alias in self.vault]
        return {"text": self.fill(params["text"]), "replaced": len(aliases), "aliases": aliases}

    def fill(self, value):
        """In place, so that after_toolcall sees the plaintext too."""
        if isinstance(value, str):
            return REFERENCE.sub(lambda match: self.vault.get(match[1], match[0]), value)
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                value[key] = self.fill(value[key])
        return value
