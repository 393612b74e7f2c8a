"""Removes each defence in turn, in a copy of the tree, and fails unless its tests go red.

Each TOML file beside this one lists [[mutant]] tables: `name`, `file`, `old` (which must occur once),
`new`, `tests` (pytest ids, each of which must go red), and `also` for further edits where a second
layer would hide the first one's absence. Arguments select mutants by a part of "FILE-STEM/NAME".
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
SIDECAR = Path("dshgate/sandbox_node/sidecar")
TESTS_FAILED = 1  # pytest's status; a collection error or an unknown id gives another


def mutants():
    for table in sorted(Path(__file__).parent.glob("*.toml")):
        for mutant in tomllib.loads(table.read_text())["mutant"]:
            yield mutant | {"name": f"{table.stem}/{mutant['name']}"}


def edits(mutant):
    return [mutant, *({"file": mutant["file"]} | edit for edit in mutant.get("also", []))]


def copy_tree(copy, rebuild):
    """Installed npm packages, and the built sidecar unless it is to change, are linked, not copied."""

    def link_instead(folder, names):
        linked = {"node_modules"} & set(names)
        if not rebuild and Path(folder) == REPOSITORY / SIDECAR:
            linked.add("dist")
        for name in linked:
            link = copy / Path(folder).relative_to(REPOSITORY) / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(folder, name))
        return linked | {name for name in names if name.startswith(".") or name == "build"}

    shutil.copytree(REPOSITORY, copy, ignore=link_instead, dirs_exist_ok=True)


@contextmanager
def scratch_copy(rebuild=False):
    """The copy, and a function that runs Python in it."""
    with tempfile.TemporaryDirectory(prefix="dshgate-mutant-") as folder:
        copy_tree(Path(folder), rebuild)
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": folder}, "capture_output": True}
        yield Path(folder), lambda *arguments: subprocess.run([sys.executable, *arguments], **options)


def outcome(mutant):
    rebuild = any(Path(edit["file"]).suffix in (".js", ".mjs", ".cjs") for edit in edits(mutant))
    with scratch_copy(rebuild) as (copy, python):
        for edit in edits(mutant):
            source = (copy / edit["file"]).read_text()
            if source.count(edit["old"]) != 1:
                return f"STALE: {edit['old']!r} occurs {source.count(edit['old'])} times"
            (copy / edit["file"]).write_text(source.replace(edit["old"], edit["new"]))
        if rebuild:
            python("hatch_build.py").check_returncode()
        for test in mutant["tests"]:
            if (status := python("-m", "pytest", "-xq", test).returncode) != TESTS_FAILED:
                return f"SURVIVED {test} (pytest exited {status})"
    return "killed"


def control(chosen):
    """A test that is red anyway would kill every mutant."""
    with scratch_copy() as (_, python):
        done = python("-m", "pytest", "-q", *sorted({test for mutant in chosen for test in mutant["tests"]}))
    print("control: green" if done.returncode == 0 else f"control: RED\n{done.stdout.decode()}", flush=True)
    return done.returncode == 0


def main(wanted):
    chosen = [m for m in mutants() if not wanted or any(part in m["name"] for part in wanted)]
    if not chosen:
        sys.exit(f"no mutant matches {wanted}")
    killed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        green = pool.submit(control, chosen)
        for mutant, result in zip(chosen, pool.map(outcome, chosen), strict=True):
            killed += result == "killed"
            print(f"{mutant['name']}: {result}", flush=True)
    print(f"{killed} of {len(chosen)} mutants killed")
    return 0 if green.result() and killed == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
