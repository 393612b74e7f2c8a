"""Fuzzes the parsers in `targets.py` with atheris (`pip install -e '.[fuzz]'`), each for a bounded time.

    python -m tests.fuzz.run [--seconds 60] [TARGET...]

An input that fails is left in build/fuzz/. Once it is fixed, add it to its target's seeds, which are tests.
"""

import argparse
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
SECONDS_FOR_ONE_INPUT = 10


def fuzz(name, seconds):
    """libFuzzer ends the process, so each target gets its own."""
    import atheris

    with atheris.instrument_imports(include=["dshgate"]):
        from tests.fuzz.targets import TARGETS

    check, seeds = TARGETS[name]
    corpus = REPOSITORY / "build" / "fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={seconds}", f"-timeout={SECONDS_FOR_ONE_INPUT}", "-max_len=4096"]
    output = [f"-artifact_prefix={corpus}-", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, *limits, *output, str(corpus)], check)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return fuzz(*args.targets, max(args.seconds, 1))

    from tests.fuzz.targets import TARGETS

    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"no target {', '.join(unknown)}; there are {', '.join(TARGETS)}")
    failures = 0
    for name in args.targets or TARGETS:
        command = [sys.executable, "-m", __spec__.name, "--child", f"--seconds={args.seconds}", name]
        done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, errors="replace")
        runs = [line.split()[-1] for line in done.stderr.splitlines() if "number_of_executed_units" in line]
        print(f"{name}: {'FAILED after' if done.returncode else 'passed'} {''.join(runs)} inputs", flush=True)
        if done.returncode:
            failures += 1
            print(done.stdout[-3000:], done.stderr[-1500:], flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
