"""Turn a plugin's recorded denials into the least grants that would cure them, shown as a diff.

--apply writes exactly the diff last shown. Credentials, whole homes and private addresses are flagged
and never applied, since a plugin can provoke any denial on purpose.

examples:
  dshgate call notes_add '{"text": "hello"}'     # denied, and recorded
  dshgate learn notes
  dshgate learn notes --apply
"""

import argparse

from dshgate.gateway.cli import console
from dshgate.gateway.cli.changes import change_of
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.manage.change import Change
from dshgate.gateway.manage.learning import apply_lesson, show_lesson


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--apply", action="store_true", help="write the diff last shown")


def _show(change: Change, name: str) -> None:
    lesson, diff = show_lesson(change, name)
    for line in diff:
        console.say(line)
    for text in lesson.withheld:
        console.warn(f"flagged, never applied: {text}")
    for text in lesson.remarks:
        console.warn(f"note: {text}")
    if diff:
        console.warn(f"To write this: dshgate learn {name} --apply")
    else:
        console.warn(
            f"No recorded denial of {name} calls for a grant. If it still fails, see `dshgate logs {name}`: "
            "what a child program or native code is denied is not recorded."
        )


def run(args: argparse.Namespace) -> int:
    with change_of(policy_path(args)) as change:
        if args.apply:
            console.say("\n".join(apply_lesson(change, args.name)))
            console.warn("Written. Call it again: a plugin that gets further may need more.")
        else:
            _show(change, args.name)
    return 0
