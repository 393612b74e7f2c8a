"""One plugin process and the lines that pass between it and the kernel."""

import ctypes
import itertools
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

LINE_LIMIT = 1_048_576
PR_SET_PDEATHSIG = 1
prctl = ctypes.CDLL(None).prctl


class Violation(AssertionError):
    """The plugin did something that would harm a real kernel."""


class Refusal(Exception):
    """An error that one side reports to the other."""


def go_json(value):
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026").encode()


def strict_json(data):
    def refuse(name):
        raise ValueError(name)

    return json.loads(data.decode(), parse_constant=refuse)


def process_table():
    """{pid: (parent, start time)} of all that still run."""
    table = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            fields = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] != b"Z":
                table[int(entry)] = int(fields[1]), fields[19]
    return table


class Process:
    """`on_request(process, frame)` and `on_exit(process)` run on the reading thread."""

    def __init__(self, argv, *, shared, on_request, on_exit, violations, **options):
        self.on_request, self.on_exit, self.violations = on_request, on_exit, violations
        self.ids = itertools.count(1)  # the plugin counts from 1 too
        self.pending = {}
        self.writing = threading.Lock()
        self.stopping = False
        self.gone = threading.Event()
        spawned = Future()
        threading.Thread(target=self.live, args=(argv, shared, options, spawned), daemon=True).start()
        self.pid = spawned.result()

    def live(self, argv, shared, options, spawned):
        """Spawns here, because the parent-death signal follows the thread that forked."""

        def prepare():
            for number, descriptor in enumerate(shared, 3):
                os.dup2(descriptor, number)
            os.setpgid(0, 0)
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        try:
            self.child = subprocess.Popen(argv, preexec_fn=prepare, close_fds=False, **pipes, **options)
        except OSError as error:
            return spawned.set_exception(error)
        spawned.set_result(self.child.pid)
        with self.child.stdout as lines:
            for line in lines:
                self.take(line)
        self.status = self.child.wait()
        self.close_input()
        self.on_exit(self)
        self.gone.set()
        for number in list(self.pending):
            self.fail(number)
        return None

    def fail(self, number):
        if reply := self.pending.pop(number, None):
            reply.set_exception(Refusal(f"the plugin exited with {self.status}"))

    def take(self, line):
        try:
            if len(line) > LINE_LIMIT:
                raise Violation(f"a line of {len(line)} bytes")
            if line.strip():
                self.dispatch(strict_json(line))
        except Violation as violation:
            self.violations.append(str(violation))
        except (ValueError, AttributeError):
            self.violations.append(f"stray stdout: {line[:200]!r}")

    def dispatch(self, frame):
        number = frame.get("id", 0)
        if type(number) is not int or number < 0:
            raise Violation(f"a bad id: {number!r}")
        if frame.get("method"):
            self.on_request(self, frame)
        elif not number:
            raise Violation("an answer to a notification")
        elif "error" in frame and not (isinstance(frame["error"], str) and frame["error"]):
            raise Violation(f"an error that is no text: {frame['error']!r}")
        elif (reply := self.pending.pop(number, None)) is None:
            raise Violation(f"a second answer, or one to no request: {number}")
        elif "error" in frame:
            reply.set_exception(Refusal(frame["error"]))
        else:
            reply.set_result(frame.get("result"))

    def send(self, frame):
        self.send_bytes(go_json({key: value for key, value in frame.items() if value is not None}) + b"\n")

    def send_bytes(self, data):
        with self.writing, suppress(OSError, ValueError):
            self.child.stdin.write(data)
            self.child.stdin.flush()

    def request(self, method, params=None):
        reply = Future()
        reply.id = next(self.ids)
        self.pending[reply.id] = reply
        self.send({"id": reply.id, "method": method, "params": params})
        if self.gone.is_set():
            self.fail(reply.id)
        return reply

    def close_input(self):
        with self.writing, suppress(OSError):
            self.child.stdin.close()

    def descendants(self):
        """{pid: start time}"""
        table, found, parents = process_table(), {}, {self.pid}
        while parents := {pid for pid, (parent, _) in table.items() if parent in parents}:
            found |= {pid: table[pid][1] for pid in parents}
        return found
