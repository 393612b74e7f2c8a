"""Installing, starting, stopping and restarting the one plugin under test."""

import fcntl
import json
import os
import random
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.hologram.kernel import packages
from tests.hologram.kernel.methods import Methods
from tests.hologram.kernel.region import FIELDS, PLUGIN, RING_SIZE, Region
from tests.hologram.kernel.stages import Stagehand
from tests.hologram.kernel.wire import Process, Refusal, Violation, process_table

VERSION = "1.4.0"
CANARY = {"HOLOGRAM_CANARY": "canary-5f1c9a"}
RESTART_DELAYS = (1, 2, 3)
CALM = 300  # seconds without a crash, after which the count starts again


class Lifecycle(Methods):
    def __init__(self, folder, *, generation=3, arena_size=4_194_308, env=None, wrapper=(), **options):
        """Options: `shuffle` answers out of order; `terse` leaves the zeros out of references; `lacks` names
        the methods that this kernel predates, and `voids` those that it answers with no result."""
        self.data = Path(folder)
        self.data.mkdir(parents=True, exist_ok=True)
        self.generation, self.env, self.wrapper = generation, env or {}, list(wrapper)
        self.shuffle, self.lacks = options.pop("shuffle", False), tuple(options.pop("lacks", ()))
        self.voids, terse = tuple(options.pop("voids", ())), options.pop("terse", False)
        assert not options, options
        self.region = Region(generation, arena_size)
        self.arena = self.region.arena
        self.arena.terse = terse
        first = os.eventfd(0)
        self.eventfd = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 10)
        os.close(first)
        self.violations, self.requests, self.background, self.crashes = [], [], [], []
        self.stagehand = Stagehand(self.region.segment, self.violations)
        self.tools, self.stages, self.skills, self.builtin, self.vault = {}, [], {}, {}, {}
        self.process = self.settings = self.media = None
        self.foreign_settings = {("files", "dir"): "/"}
        self.starts, self.starting, self.disabled, self.auto_restart = 0, False, False, True
        self.restart_delays, self.offspring = RESTART_DELAYS, {}
        self.closing, self.managing = threading.Event(), threading.RLock()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.closing.set()
        for thread in self.background:
            thread.join()
        self.stop()
        self.stagehand.check_untouched()
        self.region.close()
        os.close(self.eventfd)
        print(self.log, end="")
        if "Traceback" in self.log:
            self.violations.append("the plugin logged a traceback")
        if self.violations and kind is None:
            raise Violation("; ".join(self.violations))

    @property
    def log(self):
        path = self.data / "stderr.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def install(self, hmap):
        self.folder = packages.unpack(Path(hmap), self.data / "plugins")
        self.manifest = json.loads((self.folder / "plugin.json").read_text())
        packages.scan_skills(self.data, self.skills)

    def start(self, **handshake):
        """As at the kernel's start. Keywords replace the handshake's parameters, and None drops one."""
        packages.scan_skills(self.data, self.skills)
        self.launch(handshake)

    def launch(self, handshake):
        if self.disabled:
            raise Refusal("the plugin is disabled")
        with self.managing:
            self.spawn()
            self.starting = True
            try:
                self.shake_hands(handshake)
                self.process.request("plugin.init", {"name": self.manifest["name"]}).result()
                self.process.request("plugin.start").result()
            except (Refusal, TimeoutError) as error:
                self.disabled = "主版本不匹配" in str(error)
                self.kill()
                raise
            finally:
                self.starting = False
            self.starts += 1

    def spawn(self):
        places = {"DIR": "", "RAWFILE_DIR": "rawfile", "WORK_DIR": "work"}
        env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/root"} | CANARY | self.env
        env |= {f"HA_PLUGIN_{key}": str(self.folder / name) for key, name in places.items()}
        with open(self.data / "stderr.log", "ab") as stderr:
            self.process = Process(
                [*self.wrapper, str(self.folder / "plugin.bin")],
                shared=(self.region.fd, self.eventfd),
                on_request=self.received,
                on_exit=self.exited,
                violations=self.violations,
                cwd=self.folder,
                env=env,
                stderr=stderr,
            )

    def shake_hands(self, overrides):
        offer = {"core_version": VERSION, "plugin_name": self.manifest["name"], "field_count": len(FIELDS)}
        offer |= {"shm_size": self.region.size, "evt_ring_size": RING_SIZE}
        offer |= {"arena_version": 3 if self.generation == 3 else None} | overrides
        reply = self.process.request("handshake", {k: v for k, v in offer.items() if v is not None})
        answer = reply.result(min(self.manifest.get("handshake_timeout_sec", 10), 300))
        if answer["sdk_version"].removeprefix("v").split(".")[0] != offer["core_version"].split(".")[0]:
            raise Refusal("主版本不匹配")
        if self.generation == 3 and answer.get("arena_version") != 3:
            raise Refusal("the plugin does not speak arena version 3")

    def received(self, process, frame):
        self.requests.append(frame["method"])
        if self.shuffle or frame["method"] == "stage.lock":
            delay = random.Random(frame.get("id")).random() / 100 if self.shuffle else 0
            threading.Timer(delay, self.answer, (process, frame)).start()
        else:
            self.answer(process, frame)

    def answer(self, process, frame):
        try:
            reply = {"result": self.serve(frame["method"], frame.get("params") or {})}
        except Refusal as refusal:
            reply = {"error": str(refusal)}
        except (Violation, KeyError, TypeError, AttributeError) as error:
            self.violations.append(f"{frame['method']}: {error!r}")
            reply = {"error": "bad request"}
        if frame.get("id") and reply.get("result") is not NotImplemented:
            process.send({"id": frame["id"]} | reply)

    def exited(self, process):
        """After an unrequested exit 0 nothing happens at all: dead tools and hooks stay registered."""
        if process.stopping or process.status == 0:
            return
        self.stagehand.release("plugin")
        self.unregister()
        if self.crashes and time.monotonic() - self.crashes[-1] > CALM:
            self.crashes.clear()
        self.crashes.append(time.monotonic())
        if self.auto_restart and len(self.crashes) <= len(self.restart_delays):
            delay = self.restart_delays[len(self.crashes) - 1]
            self.background.append(threading.Thread(target=self.restart, args=(delay,), daemon=True))
            self.background[-1].start()

    def restart(self, delay):
        if not self.closing.wait(delay):
            with suppress(Refusal):
                self.launch({})

    def reload(self):
        with self.managing:
            self.stop()
            self.launch({})

    def unregister(self):
        self.tools, self.stages = {}, []
        for block in list(self.arena.blocks.values()):
            if block.owner == PLUGIN:
                self.arena.free(block)

    def kill(self):
        """A crash: only the plugin's own process is killed, not its group."""
        self.offspring |= self.process.descendants()
        self.process.child.kill()
        self.process.gone.wait()

    def stop(self):
        with self.managing:
            if (process := self.process) and not process.gone.is_set():
                self.offspring |= process.descendants()
                process.stopping = True
                try:
                    process.request("plugin.stop").result(5)
                except (Refusal, TimeoutError) as error:
                    self.violations.append(f"plugin.stop was not answered: {error!r}")
                if not process.gone.wait(5):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.gone.wait()
                if process.status != 0:
                    self.violations.append(f"the plugin exited with {process.status} after plugin.stop")
                if any(block.owner == PLUGIN for block in self.arena.blocks.values()):
                    self.violations.append("the plugin leaked a block")
            self.unregister()
            self.check_offspring()

    def check_offspring(self, patience=5):
        deadline = time.monotonic() + patience
        while self.offspring:
            table = process_table()
            self.offspring = {pid: born for pid, born in self.offspring.items() if born in table.get(pid, ())}
            if self.offspring and time.monotonic() > deadline:
                self.violations.append(f"children outlived the plugin: {sorted(self.offspring)}")
                for pid in self.offspring:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                self.offspring = {}
            time.sleep(0.01)
