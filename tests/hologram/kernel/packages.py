"""Installing a .hmap, and handing its skills to the skill manager."""

import json
import shutil
import zipfile

from tests.hologram.kernel.wire import Refusal, Violation


def unpack(hmap, plugins):
    """Replaces the plugin's whole folder; returns it."""
    if hmap.stat().st_size > 100 << 20:
        raise Refusal("the package is too large")
    with zipfile.ZipFile(hmap) as archive:
        names = archive.namelist()
        if bad := [name for name in names if ".." in name or name.startswith("/")]:
            raise Refusal(f"unsafe entries: {bad}")
        manifest = json.loads(archive.read("plugin.json")) if "plugin.json" in names else {}
        if not all(manifest.get(key) for key in ("name", "version", "entry")):
            raise Refusal("plugin.json needs name, version and entry")
        if manifest["entry"] != "plugin.bin" or "plugin.bin" not in names or manifest.get("platforms"):
            raise Refusal("the package has no entry for this platform")
        folder = plugins / manifest["name"]
        shutil.rmtree(folder, ignore_errors=True)
        for entry in archive.infolist():
            path = folder / entry.filename
            path.parent.mkdir(parents=True, exist_ok=True)
            if not entry.is_dir():
                path.write_bytes(archive.read(entry))
                path.chmod(0o755 if entry.filename == "plugin.bin" else entry.external_attr >> 16 & 0o777)
    return folder


def scan_skills(data, skills):
    """Adds to `skills`. A path seen before is not read again, and a name from a second path is fatal."""
    for folder in sorted([*data.glob("skills/*"), *data.glob("plugins/*/skill/*")]):
        body, card = folder / "SKILL.md", folder / "skill.json"
        if folder.name.startswith(".") or not (body.exists() or card.exists()):
            continue
        text = body.read_text() if body.exists() else ""
        prose = (line for line in text.splitlines() if line.strip() and not line.startswith("#"))
        skill = {"name": folder.name, "description": next(prose, ""), "text": text, "folder": folder}
        skill |= json.loads(card.read_text()) if card.exists() else {}
        if skills.setdefault(skill["name"], skill)["folder"] != folder:
            raise Violation(f"the skill {skill['name']} comes from two paths, which kills the kernel")
