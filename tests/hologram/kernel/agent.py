"""The agent's loop: tool calls, the stages around them, and what the model ends up seeing."""

import copy
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from tests.hologram.kernel.lifecycle import Lifecycle
from tests.hologram.kernel.methods import tool_timeout
from tests.hologram.kernel.region import KERNEL, PLUGIN
from tests.hologram.kernel.wire import Refusal, Violation, go_json, strict_json

RESULT_ROOM = 65_536
CANCEL_GRACE = 5
KERNEL_PREFIXES = ("memory_", "social_", "knowledge_", "doc_", "llm_", "secret_", "output_send__")


def failed(result):
    return isinstance(result, dict) and bool(result.get("isError") or result.get("error"))


def rendered(result):
    if failed(result):
        return f"failed: {result.get('error') or result['content']}"
    return result if isinstance(result, str) else json.dumps(result)


class Call:
    """A tool.invoke in flight."""

    def __init__(self, kernel, name, arguments):
        self.kernel, self.arena, self.process = kernel, kernel.arena, kernel.process
        self.timeout = tool_timeout(kernel.tools.get(name, {}))
        data = arguments if isinstance(arguments, bytes) else go_json(arguments)
        self.frame = self.arena.allocate(len(data) + RESULT_ROOM, KERNEL)
        kernel.region.bytes[self.frame.at : self.frame.at + len(data)] = data
        params = {"name": name, "frame": self.arena.reference(self.frame), "args_len": len(data)}
        self.reply = self.process.request("tool.invoke", params)

    def result(self):
        try:
            self.reply.exception(self.timeout)
        except TimeoutError:
            self.cancel()
            raise Refusal("the tool timed out") from None
        try:
            return self.collect(self.reply.result())
        finally:
            self.arena.free(self.frame)

    def collect(self, answer):
        if "result_ref" not in (answer or {}):
            raise Violation(f"a result that is not by reference: {answer}")
        block, data = self.arena.resolve(answer["result_ref"])
        flags = answer["result_ref"]["flags"]
        if block.owner == PLUGIN and flags == 3:
            self.arena.free(block)
        elif block is not self.frame or flags != 1:
            raise Violation(f"a result in another's block, or with flags {flags}")
        return strict_json(data)

    def cancel(self):
        """The frame goes to its next user, and must stay as that one left it until the kernel closes."""
        self.kernel.reuse(self.frame)
        self.kernel.cancel(self.reply, self.process)


@dataclass
class Turn:
    prompt: list = field(default_factory=list)  # the messages that pre_action added
    results: list = field(default_factory=list)  # a list of texts for each batch
    reply: str = ""


class Kernel(Lifecycle):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.neighbours = {}  # stage: function(segment), which gets the lock before the plugin does
        self.stage_timeout, self.parallel_safe = 30, {"cmd_run"}
        self.executed = []  # (name, arguments) of each of HA's own tools that really ran
        self.call_ids, self.reused = itertools.count(1), []

    def __exit__(self, *details):
        self.closing.set()
        self.stop()
        for at, length in self.reused:
            if self.region.bytes[at : at + length] != b"#" * length:
                self.violations.append("a frame was written after its call was cancelled or it moved")
        super().__exit__(*details)

    def reuse(self, block):
        self.region.bytes[block.at : block.at + block.length] = b"#" * block.length
        self.reused.append((block.at, block.length))

    def move(self, call):
        """Moves a call's frame, and gives the place that it left to another user."""
        with self.arena.mutex:
            self.arena.move(call.frame)
            self.reuse(self.arena.allocate(call.frame.length, KERNEL))

    def cancel(self, reply, process):
        process.send({"method": "call.cancel", "params": {"call_id": reply.id, "reason": "context canceled"}})
        if wait([reply], CANCEL_GRACE).not_done:
            self.violations.append("a cancel went unanswered")

    def begin(self, name, arguments):
        return Call(self, name, self.fill(arguments) if self.vault else arguments)

    def invoke(self, name, arguments):
        return self.begin(name, arguments).result()

    def stage(self, name, context):
        """Runs every hook at once and updates `context` in place. A hook's failure stops nothing."""
        context["phase"] = name
        subject = (context.get("tool_calls") or [{}])[0].get("name")
        hooks = [s for s, scope in self.stages if s == name and (scope == "global" or subject in self.tools)]
        neighbour, process = self.neighbours.get(name), self.process
        if not (hooks or neighbour):
            return context
        try:
            self.stagehand.enter(context)
        except Refusal:
            return context
        try:
            if neighbour:
                self.stagehand.lock("neighbour")
            params = {"stage": name, "seq": self.region.segment.seq}
            replies = [process.request("stage.invoke", params) for _ in hooks]
            deadline = time.monotonic() + self.stage_timeout
            if neighbour:
                neighbour(self.region.segment)
                self.stagehand.release("neighbour")
            for late in wait(replies, deadline - time.monotonic()).not_done:
                self.cancel(late, process)
            if not all(reply.done() and not reply.exception() for reply in replies):
                self.stagehand.release("plugin")
        finally:
            self.stagehand.leave()
        return context

    def execute(self, name, arguments):
        """The model's text and the raw result, which is None for the kernel's own tools."""
        if skipped := arguments.get("__arg_error"):
            return skipped, None
        if name in self.builtin:
            kernel_own = name.startswith(KERNEL_PREFIXES)
            result = self.builtin[name](arguments if kernel_own else self.fill(arguments))
            self.executed.append((name, copy.deepcopy(arguments)))
            return rendered(result), None if kernel_own else result
        if name not in self.tools or name.startswith(KERNEL_PREFIXES):
            return f"there is no tool {name}", None
        try:
            result = self.invoke(name, arguments)
        except Refusal as refusal:
            return f"failed: {refusal}", None
        return rendered(result), result

    def run_tool(self, name, arguments, call_id=None, parallel=False):
        call = {"id": call_id or f"call_{next(self.call_ids)}", "name": name, "arguments": arguments}
        context = self.stage(
            "before_toolcall", {"tool_calls": [copy.deepcopy(call)], "bag": {"comefrom": "user"}}
        )
        if (denial := context.get("response")) is not None:
            if parallel:
                self.stage("after_toolcall", context)
            return denial
        if not context["tool_calls"]:
            raise Violation("before_toolcall left tool_calls empty")
        text, raw = self.execute(name, context["tool_calls"][0]["arguments"] or {})
        outcome = {"call_id": call["id"], "name": name, "success": not failed(raw), "result": raw}
        self.stage("after_toolcall", context := context | {"tool_results": [outcome]})
        final = (context["tool_results"] or [{}])[0].get("result")
        return text if final is None else rendered(final)

    def run_batch(self, batch, parallel=False, context=None):
        """The texts of one model reply's calls, or the response with which a hook ended the turn."""
        calls = [{"id": f"call_{next(self.call_ids)}", "name": n, "arguments": a} for n, a in batch]
        context = self.stage("post_action", (context or {}) | {"tool_calls": calls})
        if context.get("response") is not None:
            return context["response"]
        calls = context["tool_calls"] or []
        parallel = parallel and all(call["name"] in self.parallel_safe for call in calls)
        with ThreadPoolExecutor(len(calls) if parallel else 1) as pool:
            return list(
                pool.map(lambda c: self.run_tool(c["name"], c["arguments"], c["id"], parallel), calls)
            )

    def turn(self, message, *batches, reply="Done."):
        turn, context = Turn(), {"raw_message": message, "user_id": "cli", "bag": {"comefrom": "user"}}
        for name in ("on_input", "pre_action"):
            if self.stage(name, context).get("response") is not None:
                return Turn(reply=context["response"])
        turn.prompt = [item for item in context.get("context_msgs") or [] if item.get("role")]
        for batch in batches:
            if isinstance(results := self.run_batch(batch, context=context), str):
                turn.reply = results
                return turn
            turn.results.append(results)
        last = self.stage("post_action", context | {"llm_text": reply})
        text = last["llm_text"] if last.get("response") is None else last["response"]
        output = self.stage("before_output", {"final_text": text})
        turn.reply = output["final_text"]
        self.stage("after_output", output)
        return turn
