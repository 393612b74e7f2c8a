"""Read or verify the audit log, which all policies of this state folder share. --policy narrows it to one.

examples:
  dshgate audit --plugin notes --event denial --since 2h
  dshgate audit --last 20 --follow
  dshgate audit --tool notes_add --arguments '{"text": "hello"}'
  dshgate audit --verify --expect 9f2c…"""

import argparse
import json
import re
import sys
import textwrap
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dshgate.gateway.cli import console
from dshgate.gateway.cli.context import policy_path
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.jsonio import canonical, parse_strictly
from dshgate.gateway.state import State
from dshgate.gateway.text import visible
from dshgate.gateway.trust.audit import Audit, verify_log
from dshgate.gateway.trust.audit_chain import parse_line
from dshgate.gateway.trust.audit_files import Reader

Record = dict[str, Any]

JSON_ON_FAILURE = {"ok": False, "reason": ""}
FOLLOW_SECONDS = 0.2
_UNITS = {"s": "seconds", "m": "minutes", "min": "minutes", "h": "hours", "d": "days"}
_SHOWN_APART = {"v", "seq", "time", "event", "policy", "plugin", "grant", "prev", "hash"}


def configure(parser: argparse.ArgumentParser) -> None:
    for field in ("plugin", "event", "tool"):
        parser.add_argument(f"--{field}", action="append", metavar="NAME", help="a name or glob; repeatable")
    parser.add_argument("--since", type=_moment, metavar="WHEN", help="30min, 2h, 7d, or a date and time")
    parser.add_argument("--arguments", metavar="JSON", help="only calls with exactly these arguments")
    parser.add_argument("-n", "--last", type=int, metavar="N", help="only the last N that match")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing new records")
    parser.add_argument("--verify", action="store_true", help="check the whole chain; exit 3 if it is broken")
    parser.add_argument("--expect", metavar="HASH", help="a hash from an earlier --verify that must be there")


def _moment(text: str) -> str:
    """As records spell their time, so that the two compare as text."""
    try:
        if ago := re.fullmatch(r"(\d+) *(s|m|min|h|d)", text):
            moment = datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        else:
            moment = datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 2h or 2026-03-01T09:00") from None
    return moment.isoformat()


def run(args: argparse.Namespace) -> int:
    state = State.from_environment()
    if args.verify or args.expect is not None:
        return _verify(state, args)
    if args.last is not None and args.last < 0:
        raise BadUsage("--last takes a number of records, which cannot be negative")
    wanted = _filter(state, args)
    printer = _Printer(args.json)
    with closing(Reader(state)) as reader:
        records = filter(wanted, _records(reader))
        printer.show(records if args.last is None else iter(deque(records, args.last)))
        while args.follow:
            time.sleep(FOLLOW_SECONDS)
            printer.show(filter(wanted, _records(reader)))
    if not printer.count:
        console.warn(f"no matching record in {state.root}")
    return 0


def _verify(state: State, args: argparse.Namespace) -> int:
    chain, torn_bytes = verify_log(state, args.expect)
    if torn_bytes:
        console.warn(f"the last {torn_bytes} bytes are an unfinished record, which the next writer will drop")
    if args.json:
        console.print_json(
            {"ok": True, "first": chain.first, "last": chain.head.seq, "hash": chain.head.hash}
        )
    elif chain.first:
        console.say(
            f"ok: records {chain.first} to {chain.head.seq} are intact; the last is {chain.head.hash}"
        )
    else:
        console.say(f"ok: there is no record yet in {state.root}")
    return 0


def _filter(state: State, args: argparse.Namespace) -> Callable[[Record], bool]:
    globs = {field: given for field in ("plugin", "event", "tool") if (given := getattr(args, field))}
    exact = {"policy": str(policy_path(args))} if args.policy else {}
    if args.arguments is not None:
        try:
            arguments = canonical(parse_strictly(args.arguments.encode()))
        except (ValueError, TypeError) as error:
            raise BadUsage(f"--arguments is not valid JSON: {error}") from None
        exact["arguments"] = Audit(state, Path()).digest(arguments)

    def wanted(record: Record) -> bool:
        return (
            record["time"] >= (args.since or "")
            and all(record.get(field) == value for field, value in exact.items())
            and all(
                field in record and any(fnmatchcase(str(record[field]), glob) for glob in given)
                for field, given in globs.items()
            )
        )

    return wanted


def _records(reader: Reader) -> Iterator[Record]:
    for file, number, line in reader.lines():
        try:
            yield parse_line(line)
        except ValueError as error:
            console.warn(f"line {number} of {file} is left out, as {error}; run `dshgate audit --verify`")


class _Printer:
    """One line for each record, under a heading whenever the policy changes."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._policy = ""
        self.count = 0

    def show(self, records: Iterator[Record]) -> None:
        for record in records:
            self.count += 1
            (console.print_json if self._as_json else self._describe)(record)
        sys.stdout.flush()

    def _describe(self, record: Record) -> None:
        if record["policy"] != self._policy:
            self._policy = record["policy"]
            console.say(f"# {visible(self._policy)}")
        details = " ".join(
            f"{name}={_word(value)}"
            for name, value in record.items()
            if name not in _SHOWN_APART and value not in ("", None)
        )
        opening = f"{record['seq']:>6} {record['time'][:19]}Z {record['event']:<10}"
        console.say(visible(f"{opening} {record.get('plugin') or '-'} {details}".rstrip()))
        if record.get("grant"):
            lines = f"to allow it, add to the policy:\n{textwrap.indent(str(record['grant']).rstrip(), '  ')}"
            console.say(textwrap.indent(lines, " " * 9))


def _word(value: object) -> str:
    """Quoted where a plugin's text could pass for further fields."""
    plain = isinstance(value, str) and re.fullmatch(r'[^\s="]+', value)
    return str(value) if plain else json.dumps(value, ensure_ascii=False)
