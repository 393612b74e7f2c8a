"""Running a stage: one shared context at a time, a lock for its writers, and hooks that fail open."""

import threading

from tests.hologram.kernel.wire import Refusal, Violation

LOCK_WAIT = 30


class Stagehand:
    def __init__(self, segment, violations):
        self.segment, self.violations = segment, violations
        self.changed = threading.Condition()
        self.context, self.inside, self.holder = None, 0, None
        self.skipped = []  # the phases whose context did not fit
        self.image = segment.image()

    def check_untouched(self):
        """The segment as the last holder of the lock left it."""
        if self.holder is None and self.segment.image() != self.image:
            self.violations.append("the stage segment was written without the lock")
            self.image = self.segment.image()

    def enter(self, context):
        """A stage that starts while another is in flight joins it, and its own context goes unseen."""
        with self.changed:
            if not self.inside:
                self.check_untouched()
                try:
                    self.segment.write_out(context)
                except Refusal:
                    self.skipped.append(context["phase"])
                    raise
                finally:
                    self.image = self.segment.image()
                self.context = context
            self.inside += 1

    def leave(self):
        with self.changed:
            self.inside -= 1
            if self.inside:
                return
            self.check_untouched()
            self.holder = None
            try:
                self.context.update(self.segment.read())
                self.segment.compact()
            except Violation as violation:
                self.violations.append(str(violation))
            self.image = self.segment.image()
            self.changed.notify_all()

    def lock(self, who):
        """Re-entrant for one plugin, as the real one is."""
        with self.changed:
            if not self.changed.wait_for(lambda: self.holder in (None, who), LOCK_WAIT) or not self.inside:
                raise Refusal("no stage is running, or its lock is not free")
            self.check_untouched()
            self.holder = who

    def unlock(self, who):
        if not self.release(who):
            raise Refusal("the lock is not held")

    def release(self, who):
        with self.changed:
            if self.holder != who:
                return False
            self.holder, self.image = None, self.segment.image()
            self.changed.notify_all()
            return True
