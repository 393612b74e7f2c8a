"""Measures dshgate beside its peers. It exits with 1 if a row could not be measured, and not for a miss."""

import argparse
import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import calls, egress, hooks, jail, manual, packages, report, scale, standing
from bench.contenders import Stage
from bench.figures import Unmeasurable
from tests.support.isolation import enter_private_network

ROWS = {
    row.__name__: row
    for row in (
        *(calls.first, calls.warm, calls.cli, standing.ready, jail.jail, egress.egress, standing.memory),
        *(packages.pin, hooks.hooks, scale.plugins, scale.files, scale.load),
    )
}
ROW_SECONDS = 180


def _give_up(*_):
    raise Unmeasurable(f"it took over {ROW_SECONDS} s")


def _measure(name):
    enter_private_network()
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(ROW_SECONDS)
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        return list(ROWS[name](Stage(Path(folder).resolve())))


def _arguments():
    listing = "\n".join(f"  {name:8}{row.__doc__}" for name, row in ROWS.items())
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m bench", None, __doc__, f"rows:\n{listing}", [], layout)
    parser.add_argument("rows", metavar="ROW", nargs="*", help="default: all")
    parser.add_argument("--write", action="store_true", help="put the figures into docs/performance.md")
    args = parser.parse_args()
    if args.write and args.rows:
        parser.error("--write takes every row, so that the manual's figures come from one run")
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no row is named {', '.join(sorted(unknown))}; there are {', '.join(ROWS)}")
    return args


def main():
    args, figures, failed = _arguments(), [], False
    for name in args.rows or ROWS:
        start = time.monotonic()
        # A process for each row, so that its namespaces and its launcher end with it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                figures += pool.submit(_measure, name).result()
                print(f"{name}: measured in {time.monotonic() - start:.0f} s", file=sys.stderr)
            except Exception as error:  # the other rows are still worth having
                if not isinstance(error, Unmeasurable):
                    traceback.print_exc()
                print(f"{name}: not measured: {error}", file=sys.stderr)
                failed = True
    print(report.markdown(figures, padded=True))
    if args.write and not failed:
        manual.write(figures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
