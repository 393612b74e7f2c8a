"""Once a key is trusted, only the policy and lock that it signed are used."""

import asyncio
import json
import stat
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.errors import Refused
from dshgate.gateway.runtime.messages import Caller
from dshgate.gateway.trust import signatures
from tests.trust.support import Key, until

HELLO = "tool('hello', () => 'hi'); tool('purge', () => 'gone')"


@pytest.fixture
def key(site):
    return Key(site, "deploy")


@pytest.fixture
def signed(site, key):
    site.deploy({"notes": site.plugin("notes", HELLO, tools={"hello": "allow"})})
    site.run("sign", "--key", key.private, status=0)
    return site


def allow_purge(site):
    site.write_policy({"notes": site.plugin("notes", HELLO)})


def test_keygen_makes_a_private_pair_and_never_overwrites_it(site):
    private = site.root / "密钥 folder" / "deploy"
    site.run("keygen", private, status=0)
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert "PUBLIC KEY" in private.with_suffix(".pub").read_text()
    before = private.read_bytes()
    assert "exists" in site.run("keygen", private, status=2).stderr
    assert private.read_bytes() == before


def test_a_key_can_have_a_passphrase(site):
    def typing(text, *args):
        # With no terminal, the passphrase is read from stdin.
        options = {"cwd": site.folder, "env": site.environment(), "start_new_session": True}
        command = [sys.executable, "-m", "dshgate", *args]
        return subprocess.run(command, input=text, capture_output=True, text=True, **options).returncode

    site.write_policy({})
    assert typing("one\ntwo\n", "keygen", "key", "--passphrase") == 2
    assert typing("口令\n口令\n", "keygen", "key", "--passphrase") == 0
    assert [typing(text, "sign", "--key", "key") for text in ("", "wrong\n", "口令\n")] == [2, 3, 0]


def test_sign_refuses_a_public_key_and_a_broken_policy(site, key):
    site.write_policy({})
    assert "not an Ed25519 private key" in site.run("sign", "--key", key.public, status=2).stderr
    site.write_policy({}, unknown=1)
    site.run("sign", "--key", key.private, status=2)
    assert not signatures.signature_path(site.policy).exists()


def test_a_signed_pair_runs_and_no_signature_is_needed_until_a_key_is_trusted(signed, key):
    assert signed.call("hello", env=key.trust)["text"] == "hi"
    signed.run("check", env=key.trust, status=0)
    allow_purge(signed)
    assert signed.call("purge")["text"] == "gone"


def forge_digest(site):
    allow_purge(site)
    path = signatures.signature_path(site.policy)
    forged = json.loads(signatures.sign(site.policy.read_bytes(), site.lock.read_bytes(), lambda _: b""))
    path.write_text(json.dumps(forged | {"signature": json.loads(path.read_text())["signature"]}))


CHANGES = {
    "policy": (allow_purge, "policy changed"),
    "lock": (lambda site: site.lock.write_text(site.lock.read_text() + " "), "lock changed"),
    "no lock": (lambda site: site.lock.unlink(), "lock changed"),
    "unsigned": (lambda site: signatures.signature_path(site.policy).unlink(), "no signature"),
    "emptied": (lambda site: signatures.signature_path(site.policy).write_text(""), "unreadable"),
    "another key": (lambda site: site.run("sign", "--key", Key(site, "own").private), "trusted key"),
    "forged digest": (forge_digest, "altered"),
}


@pytest.mark.parametrize(("change", "cause"), CHANGES.values(), ids=CHANGES)
def test_an_unsigned_or_altered_pair_is_refused_at_start(signed, key, change, cause):
    change(signed)
    for command in (["call", "hello"], ["serve"], ["check"]):
        done = signed.run(*command, env=key.trust, status=3)
        assert cause in done.stderr + done.stdout


async def test_an_altered_pair_is_refused_on_reload_until_it_is_signed(signed, key):
    from dshgate.gateway.runtime.gateway import Gateway

    async def text_of(tool):
        return (await gateway.call(tool, {}, Caller("test"))).text

    async def says_why():
        return "policy changed" in await text_of("dshgate_status")

    async with Gateway(signed.policy, signed.state, keys=[key.public.read_bytes()], serving=True) as gateway:
        allow_purge(signed)
        await until(says_why)
        assert await text_of("hello") == "hi" and await text_of("purge") != "gone"
        await asyncio.to_thread(signed.run, "sign", "--key", key.private, status=0)
        await until(lambda: "purge" in [tool.name for tool in gateway.tools()])
        assert await text_of("purge") == "gone"


def test_trust_adds_up_from_the_system_the_variable_and_the_bundle(site, monkeypatch):
    system, named, bundled = (Key(site, name) for name in ("system/a", "named/b", "c"))
    monkeypatch.setattr(signatures, "SYSTEM_TRUST", site.root / "absent")
    assert signatures.trusted_keys() == []
    monkeypatch.setattr(signatures, "SYSTEM_TRUST", system.public.parent)
    for place in (named.public, named.public.parent):
        monkeypatch.setenv("DSHGATE_TRUST", str(place))
        keys = signatures.trusted_keys([bundled.public.read_bytes(), system.raw])
        assert sorted(keys) == sorted([system.raw, named.raw, bundled.raw])


@pytest.mark.parametrize("place", ["missing.pub", "empty", "deploy", "junk"])
def test_trust_that_cannot_be_read_is_not_taken_for_no_trust(site, key, monkeypatch, place):
    for folder in ("empty", "junk"):
        (site.root / folder).mkdir()
    (site.root / "junk" / "key.pub").write_text("not a key")
    monkeypatch.setenv("DSHGATE_TRUST", str(site.root / place))
    with pytest.raises(Refused, match=place):
        signatures.trusted_keys()


def test_only_the_very_bytes_that_were_signed_verify(site, key):
    @given(st.binary(min_size=1), st.binary(), st.data())
    def holds(policy, lock, data):
        signatures.signature_path(site.policy).write_bytes(signatures.sign(policy, lock, key.sign))
        signatures.verify(site.policy, policy, lock, [bytes(32), key.raw])
        cut = data.draw(st.integers(0, len(policy) - 1))
        with pytest.raises(Refused, match="policy and the lock changed"):
            signatures.verify(site.policy, policy[:cut], policy[cut:] + lock, [key.raw])

    holds()


def test_a_signature_serves_only_its_own_purpose(key):
    document = signatures.signed("approval", {"version": 1}, key.sign)
    assert signatures.is_signed("approval", document, [key.raw])
    assert not signatures.is_signed("deployment", document, [key.raw])
