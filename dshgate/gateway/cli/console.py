"""Results go to stdout and all else to stderr, with control characters escaped on the way."""

import json
import sys

from dshgate.gateway.text import visible


def say(text: str) -> None:
    print(visible(text, keep="\n\t"))


def warn(text: str) -> None:
    sys.stdout.flush()  # the two may go to one pipe
    print(visible(text, keep="\n\t"), file=sys.stderr)


def print_json(value: object) -> None:
    text = json.dumps(value, ensure_ascii=False)
    # Either spelling parses to the same value; the escaped one is safe on a terminal.
    print(text if text.isprintable() else json.dumps(value))
