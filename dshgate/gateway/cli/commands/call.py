"""Call a tool in its sandbox, under the policy.

examples:
  dshgate call notes_add '{"text": "hello"}'
  dshgate call notes_add - < arguments.json
"""

import argparse
import codecs
import os
import sys
from typing import Any

from dshgate.gateway.cli import one_call
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.jsonio import parse_strictly

JSON_ON_FAILURE = one_call.JSON_ON_FAILURE
_MOST_BYTES = 16 << 20  # a sidecar's frame


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tool", metavar="TOOL")
    parser.add_argument("arguments", metavar="JSON", nargs="?", default="{}", help="an object; - reads stdin")


def read_arguments(text: str) -> dict[str, Any]:
    data = sys.stdin.buffer.read(_MOST_BYTES + 1) if text == "-" else os.fsencode(text)
    if len(data) > _MOST_BYTES:
        raise BadUsage(f"the arguments are over the limit of {_MOST_BYTES >> 20} MiB")
    try:
        arguments = parse_strictly(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise BadUsage(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise BadUsage('the arguments must be a JSON object, such as {"text": "hello"}')
    return arguments


def run(args: argparse.Namespace) -> int:
    arguments = read_arguments(args.arguments)
    return one_call.run(args, lambda gateway, caller: gateway.call(args.tool, arguments, caller))
