"""A call that asks waits for a person, and an approval lets exactly that call through once."""

import json
import os
import pty
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

from dshgate.gateway.errors import Refused
from dshgate.gateway.runtime import approvals as module
from dshgate.gateway.runtime.approvals import Approvals
from dshgate.gateway.runtime.messages import Caller, Question
from dshgate.gateway.trust.audit import Audit, read_records
from tests.support.site import COMMAND, Site
from tests.trust.support import Key, ids_in

SEND = Question("mail", "mail_send", {"to": "ann", "text": "hello"}, "it leaves the machine")
NOBODY = Caller("test")


@pytest.fixture
def gateway(site):
    """Makes one gateway's approvals."""
    site.write_policy({})
    with ExitStack() as stack:
        yield lambda keys=(), policy=site.policy: Approvals(
            site.state, policy, keys, stack.enter_context(closing(Audit(site.state, policy)))
        )


async def refusal(approvals, question=SEND, caller=NOBODY):
    with pytest.raises(Refused) as caught:
        await approvals.decide(question, caller)
    return str(caught.value)


async def waiting_id(approvals, question=SEND, caller=NOBODY):
    return ids_in(await refusal(approvals, question, caller))[-1]


def answers(site, policy=None):
    return site.state.of_policy(policy or site.policy, "approvals", "once")


def test_a_tool_that_asks_runs_once_for_each_approval(site):
    site.deploy({"mail": site.plugin("mail", "tool('send', a => `sent ${a.to}`)", tools={"send": "ask"})})
    denied = site.call("send", {"to": "ann"})
    assert denied["status"] == 3
    assert '"to": "ann"' in site.run("approve", *ids_in(denied["text"]), status=0).stdout
    assert site.call("send", {"to": "bob"})["status"] == 3
    assert site.call("send", {"to": "ann"})["text"] == "sent ann"
    assert site.call("send", {"to": "ann"})["status"] == 3


async def test_an_approval_covers_only_the_exact_call(site, gateway):
    approvals = gateway()
    site.run("approve", await waiting_id(approvals), status=0)
    for change in ({"plugin": "x"}, {"tool": "x"}, {"reason": "x"}, {"arguments": {"to": "ann"}}):
        await refusal(approvals, replace(SEND, **change))
    await approvals.decide(replace(SEND, arguments={"text": "hello", "to": "ann"}), NOBODY)
    await refusal(approvals)
    statuses = [record["status"] for record in read_records(site.state) if record["event"] == "approval"]
    assert statuses == ["approved", "used"]


async def test_one_of_many_racing_gateways_gets_the_approval(site, gateway):
    rivals = [gateway().once for _ in range(8)]
    together = threading.Barrier(len(rivals))

    def race(answers):
        # Every rival has read the approval before any goes on to spend it.
        read = answers._approval
        answers._approval = lambda subject: (read(subject), together.wait())[0]
        return answers.spend("subject")

    rivals[0].approve("subject", None)
    with ThreadPoolExecutor(len(rivals)) as pool:
        assert sum(pool.map(race, rivals)) == 1


@pytest.mark.parametrize("answer", [True, False])
async def test_a_host_that_can_ask_is_asked_and_nothing_waits(gateway, answer):
    approvals, asked = gateway(), []

    async def ask(question):
        asked.append(question)
        return answer

    if answer:
        await approvals.decide(SEND, Caller("mcp", ask))
    else:
        assert "declined" in await refusal(approvals, SEND, Caller("mcp", ask))
    assert asked == [SEND] and approvals.waiting() == []


async def test_on_ask_answers_without_a_person(gateway):
    approvals = gateway()
    await approvals.decide(SEND, NOBODY, "allow")
    with pytest.raises(Refused, match="on_ask: deny"):
        await approvals.decide(SEND, NOBODY, "deny")
    assert approvals.waiting() == []


async def test_a_call_that_meets_two_asks_can_get_past_both(site, gateway):
    approvals, second = gateway(), replace(SEND, plugin="guard")
    site.run("approve", await waiting_id(approvals), status=0)
    await approvals.decide(SEND, NOBODY)
    site.run("approve", *ids_in(await refusal(approvals, second)), status=0)
    await approvals.decide(SEND, NOBODY)
    await approvals.decide(second, NOBODY)


async def test_reject_takes_back_an_approval_and_ends_the_asking(site, gateway):
    approvals = gateway()
    waiting = await waiting_id(approvals)
    assert waiting in site.run("approve", status=0).stdout
    site.run("approve", waiting, status=0)
    site.run("reject", waiting, status=0)
    assert "rejected" in await refusal(approvals)
    assert "nothing has the id" in site.run("approve", waiting, status=2).stderr


async def test_approve_shows_all_of_the_call_escaped(site, gateway):
    arguments = {"text": "a\u202eb\x1b[2K" + "x" * 100_000 + "END", "lone": "\ud800", "big": 10**30}
    approvals = gateway()
    question = replace(SEND, arguments=arguments, reason="fine\nApproved 1: yes\x9b")
    waiting = await waiting_id(approvals, question)
    shown = site.run("approve", waiting, "--dry-run", status=0).stdout
    assert "a\\u202eb" in shown and "END" in shown and "fine\\nApproved" in shown
    assert shown.replace("\n", "").isprintable()
    assert "--always is for dynamic" in site.run("approve", waiting, "--always", status=2).stderr
    await refusal(approvals, question)


@pytest.mark.parametrize(("typed", "status"), [(b"\n", 3), (b"y\n", 0)])
async def test_on_a_terminal_approve_asks_first(site, gateway, typed, status):
    approvals = gateway()
    command = [*COMMAND, "approve", await waiting_id(approvals)]
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        keys.write(typed)
        assert (
            subprocess.run(command, cwd=site.folder, env=site.environment(), stdin=stdin).returncode == status
        )
    assert approvals.once.is_approved(approvals.waiting()[0].subject) == (status == 0)


async def test_an_edited_entry_cannot_show_one_call_and_approve_another(site, gateway):
    waiting = await waiting_id(gateway())
    (entry,) = site.state.root.rglob(f"*{waiting}.json")
    entry.write_text(entry.read_text().replace("ann", "myself"))
    site.run("approve", waiting, status=2)


async def test_a_vault_value_is_never_stored_or_shown(site, gateway):
    approvals, caller = gateway(), Caller("ha", vault={"@{token}": "s3cr3t-value"})
    question = replace(SEND, arguments={"key": ["is s3cr3t-value"]}, reason="sends s3cr3t-value")
    message = await refusal(approvals, question, caller)
    shown = site.run("approve", *ids_in(message), status=0).stdout
    stored = b"".join(path.read_bytes() for path in site.state.root.rglob("*") if path.is_file())
    assert "is @{token}" in shown and "s3cr3t" not in shown + message and b"s3cr3t" not in stored
    await refusal(approvals, replace(SEND, arguments={"key": ["is @{token}"]}, reason="sends @{token}"))
    await approvals.decide(question, caller)


async def test_waiting_calls_are_bounded_for_each_plugin(gateway):
    approvals = gateway()
    first = await waiting_id(approvals)
    for n in range(module.MAX_WAITING + 5):
        last = await waiting_id(approvals, Question("noisy", "tool", {"n": n}, ""))
    ids = [call.id for call in approvals.waiting()]
    assert len(ids) == 1 + module.MAX_WAITING and {first, last} <= set(ids)
    assert "too large" in await refusal(
        approvals, replace(SEND, arguments={"x": "x" * module.MAX_CALL_BYTES})
    )


async def test_approvals_and_waiting_calls_expire(site, gateway, monkeypatch):
    approvals = gateway()
    site.run("approve", await waiting_id(approvals), status=0)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + module.ANSWER_LIFETIME + 1)
    await refusal(approvals)
    assert approvals.waiting()
    monkeypatch.setattr(time, "time", lambda: now + module.WAITING_LIFETIME + 600)
    assert approvals.waiting() == []


async def test_once_a_key_is_trusted_only_its_approval_counts(site, gateway):
    key, own = Key(site, "deploy"), Key(site, "own")
    approvals = gateway([key.raw])
    waiting = await waiting_id(approvals)
    assert "--key" in await refusal(approvals) and "--key" in site.run("approve", waiting, status=3).stderr
    site.run("approve", waiting, "--key", own.private, env=key.trust, status=3)
    for forger in (None, own.sign):
        approvals.once.approve(approvals.waiting()[0].subject, forger)
        await refusal(approvals)
    site.run("approve", waiting, "--key", key.private, env=key.trust, status=0)
    await approvals.decide(SEND, NOBODY)


async def test_a_signed_approval_cannot_be_moved_or_edited(site, gateway):
    key, elsewhere = Key(site, "deploy"), site.folder / "other.yaml"
    approvals, other = gateway([key.raw]), replace(SEND, arguments={"to": "everyone"})
    site.run("approve", await waiting_id(approvals), "--key", key.private, status=0)
    (genuine,) = answers(site).glob("*.yes")
    await refusal(approvals, other)
    (subject,) = {call.subject for call in approvals.waiting()} - {genuine.stem}
    for edit in ({}, {"subject": subject}):
        genuine.with_stem(subject).write_text(json.dumps(json.loads(genuine.read_text()) | edit))
        await refusal(approvals, other)
    shutil.copy(genuine, answers(site, elsewhere))
    await refusal(gateway([key.raw], elsewhere))
    await approvals.decide(SEND, NOBODY)


async def test_a_used_approval_cannot_be_replayed(site, gateway):
    key = Key(site, "deploy")
    approvals = gateway([key.raw])
    site.run("approve", await waiting_id(approvals), "--key", key.private, status=0)
    (file,) = answers(site).glob("*.yes")
    copy = file.read_bytes()
    await approvals.decide(SEND, NOBODY)
    file.write_bytes(copy)
    await refusal(gateway([key.raw]))
    for receipt in answers(site).glob("*.spent"):
        os.unlink(receipt)
    await refusal(approvals)


@pytest.mark.root
async def test_root_approves_for_another_user_with_a_key_that_only_root_reads():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        site, user = Site(Path(folder)), 54321
        site.write_policy({})
        key = Key(site, "deploy")
        key.private.chmod(0o600)
        with closing(Audit(site.state, site.policy)) as audit:
            approvals = Approvals(site.state, site.policy, [key.raw], audit)
            waiting = await waiting_id(approvals)
            subprocess.run(["chown", "-R", f"{user}:{user}", site.state.root], check=True)
            site.run("approve", waiting, "--key", key.private, status=0)
            assert {path.stat().st_uid for path in site.state.root.rglob("*")} == {user}
            await approvals.decide(SEND, NOBODY)
