"""Print the policy's JSON Schema, for completion and checking in an editor.

examples:
  dshgate schema > dshgate.schema.json
  # then start dshgate.yaml with this line:
  # yaml-language-server: $schema=./dshgate.schema.json
"""

import argparse
import json

from dshgate.gateway.cli import console
from dshgate.policy.editor_schema import editor_schema


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(args: argparse.Namespace) -> int:
    console.say(json.dumps(editor_schema(), indent=2))
    return 0
