"""A hostile archive is refused by name and leaves nothing; its honest twin is stored."""

import gzip
import io
import stat
import struct
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dshgate.gateway.errors import GatewayError, Refused
from dshgate.gateway.packages import limits
from dshgate.gateway.packages.members import BadArchive, Spool
from dshgate.gateway.packages.names import contained, package_name
from dshgate.gateway.packages.tar_reader import read_tar
from tests.packages.making import (
    END,
    contents,
    hard_link,
    leftovers,
    manifest,
    member,
    stored,
    symlink,
    take,
    tgz,
    write,
    zipped,
)

GNU, USTAR = tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT
MANIFEST = member("p/package.json", "{}")
A = member("p/a", "A")
LINK = stat.S_IFLNK | 0o777


def tar(*blocks):
    return tgz(MANIFEST, *blocks)


def zip_(*entries, **options):
    return zipped(("p/package.json", "{}"), *entries, **options)


def extended(records, kind=tarfile.XHDTYPE):
    return member("pax", records, kind, USTAR)


def patched(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


def with_size_field(header, field):
    header = patched(patched(header, 124, field), 148, b" " * 8)
    return patched(header, 148, b"%06o\0" % sum(header))


def with_declared_size(archive, size):
    """The last member's unpacked size, changed in both of its headers."""
    for signature, offset in ((b"PK\3\4", 22), (b"PK\1\2", 24)):
        archive = patched(archive, archive.rindex(signature) + offset, struct.pack("<I", size))
    return archive


def with_unlisted_member():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in ("p/package.json", "p/hidden", "p/a"):
            archive.writestr(name, "{}")
        del archive.filelist[1]
    return buffer.getvalue()


def streamed_zip():
    class Unseekable(io.BytesIO):
        def seek(self, *_):
            raise OSError

    buffer = Unseekable()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("p/package.json", "{}")
        with archive.open("p/a", "w", force_zip64=True) as file:
            file.write(b"A")
    return buffer.getvalue()


HOSTILE = {
    # Names
    "parent": (tar(member("p/../../x")), "leads out"),
    "parent that comes back": (tar(member("p/d/../x")), "leads out"),
    "absolute": (tar(member("/x")), "absolute"),
    "drive": (zip_(("C:/x", "")), "absolute"),
    "backslash": (zip_(("p/..\\x", "")), "backslash"),
    "parent in zip": (zip_(("../x", "")), "leads out"),
    "parent in a pax name": (tar(member("p/x", pax_headers={"path": "../x"})), "leads out"),
    "parent in a GNU name": (tar(member("../" + "x" * 120, format=GNU)), "leads out"),
    "parent in the ustar prefix": (tar(member(f"../{'d' * 90}/{'x' * 90}", format=USTAR)), "leads out"),
    "NUL in a pax name": (tar(member("p/x", pax_headers={"path": "p/x\0y"})), "control character"),
    "NUL in a zip name": (zip_(("p/x!y", "")).replace(b"x!y", b"x\0y"), "disagree"),
    "newline": (tar(member("p/x\ny")), "control character"),
    "not UTF-8": (tar(member("p/\udcff", format=GNU)), "not UTF-8"),
    "a file for a root": (tar(member(".")), "two different entries"),
    "GBK in zip": (zip_(("p/ZZZZ", "")).replace(b"ZZZZ", "说明".encode("gbk")), "not UTF-8; unpack"),
    # Links and special files
    "link out": (tar(symlink("p/l", "../../x")), "link '/p/l'"),
    "absolute link": (tar(A, symlink("p/l", "/p/a")), "link '/p/l'"),
    "link out in zip": (zip_(("p/l", "../../x", LINK)), "link '/p/l'"),
    "link out through a link": (tar(symlink("p/d/u", ".."), symlink("p/l", "d/u/../..")), "link '/p/"),
    "write through a link": (tar(symlink("p/l", "d"), member("p/d/a"), member("p/l/b")), "two different"),
    "file over a link": (tar(A, symlink("p/l", "a"), member("p/l", "B")), "two different"),
    "link loop": (tar(symlink("p/l", "m"), symlink("p/m", "l")), "link '/p/l'"),
    "link to its own folder": (tar(symlink("p/d/l", ".")), "contains it"),
    "folders that link each other": (tar(symlink("p/d/l", "../e"), symlink("p/e/l", "../d")), "deep"),
    "dangling link": (tar(symlink("p/l", "gone")), "link '/p/l'"),
    "hard link out": (tar(hard_link("p/h", "../x")), "no earlier file"),
    "hard link read as relative": (tar(A, hard_link("p/h", "a")), "no earlier file"),
    "hard link to a link": (tar(A, symlink("p/l", "a"), hard_link("p/h", "p/l")), "no earlier file"),
    "device": (tar(member("p/d", kind=tarfile.CHRTYPE)), "device"),
    "pipe": (tar(member("p/d", kind=tarfile.FIFOTYPE)), "pipe"),
    "pipe in zip": (zip_(("p/d", "", stat.S_IFIFO)), "pipe"),
    # Names that are one file somewhere
    "case": (tar(A, member("p/A")), "one file"),
    "case of a folder": (tar(member("p/lib/a"), member("p/Lib/b")), "one file"),
    "composition": (tar(member("p/\xe9"), member("p/e\u0301")), "one file"),
    "ligature": (zip_(("p/\ufb01", ""), ("p/fi", "")), "one file"),
    "sharp s": (tar(member("p/\xdf"), member("p/SS")), "one file"),
    "file and folder": (tar(A, member("p/a/b")), "two different"),
    # Bombs
    "huge member": (tar(member("p/x", size=limits.MAX_BYTES, format=GNU)), "2 GiB"),
    "huge member in zip": (with_declared_size(zip_(("p/x", "")), limits.MAX_BYTES), "2 GiB"),
    "more than declared": (with_declared_size(zip_(("p/x", "0" * 10_000)), 10), "CRC"),
    "huge by hard links": (
        tar(member("p/a", bytes(4 << 20)), *(hard_link(f"p/{n}", "p/a") for n in range(513))),
        "2 GiB",
    ),
    "huge pax header": (tar(member("pax", kind=tarfile.XHDTYPE, size=1 << 32, format=GNU)), "64 KiB"),
    "huge GNU name": (tar(member("n", kind=tarfile.GNUTYPE_LONGNAME, size=1 << 32, format=GNU)), "64 KiB"),
    "endless headers": (tar(extended(b"65000 a=" + b"x" * 64991 + b"\n") * 2100), "128 MiB"),
    "pax record of no length": (tar(extended("0 a=b\n"), A), "damaged pax"),
    "negative size": (tar(member("p/x", size=-512, format=GNU)), "damaged tar"),
    "sparse": (tar(member("p/x", kind=tarfile.GNUTYPE_SPARSE, format=GNU)), "sparse"),
    "sparse in pax": (tar(member("p/x", pax_headers={"GNU.sparse.size": "9" * 15})), "sparse"),
    "endless padding": (tar(bytes(20 << 20)), "after its end"),
    "too deep": (tar(member("p/" + "d/" * 64 + "x")), "64 folders deep"),
    "too long": (tar(member("p/" + "x" * 256)), "too long"),
    "bzip2 in zip": (zip_(method=zipfile.ZIP_BZIP2), "deflate"),
    # What two readers would see differently
    "repeated": (tar(A, member("p/a", "B")), "two different"),
    "repeated by another spelling": (tar(A, member("p/./a", "B")), "two different"),
    "repeated in zip": (zip_(("p/a", "A"), ("p/a", "B")), "two different"),
    "pax size": (tar(member("p/x", pax_headers={"size": "1024"}), A), "two sizes"),
    "pax size before a header": (
        tar(extended("12 size=512\n"), member("p/" + "x" * 120, format=GNU)),
        "contradict",
    ),
    "two names": (tar(extended("12 path=p/y\n"), member("p/" + "x" * 120, format=GNU)), "contradict"),
    "global name": (tar(extended("12 path=p/y\n", tarfile.XGLTYPE), A), "contradict"),
    "folder with contents": (tar(member("p/d", A, tarfile.DIRTYPE)), "has contents"),
    "folder with contents in zip": (zip_(("p/d/", "A")), "has contents"),
    "size after a NUL": (
        tar(with_size_field(member("p/x"), b"\0" + b"1000".zfill(10) + b"\0"), A),
        "damaged tar",
    ),
    "members after the end": (tar(bytes(512), A), "after its end"),
    "second gzip stream": (tar() + tgz(A), "after its end"),
    "bad checksum": (tar(patched(A, 2, b"b")), "damaged tar"),
    "local name": (zip_(("p/a", "A")).replace(b"p/a", b"p/b", 1), "disagree"),
    "local size": (patched(zip_(), 22, b"\1"), "disagree"),
    "local method": (patched(zip_(), 8, b"\0"), "disagree"),
    "unlisted member": (with_unlisted_member(), "disagree"),
    "zip after a zip": (zip_(("p/a", "A")) + zip_(), "before its first"),
    # Damage
    "cut tar": (gzip.compress((MANIFEST + member("p/x", "x" * 2000))[:2000]), "cut short"),
    "cut gzip": (tar(A)[:-9], "cannot be unpacked"),
    "bad gzip checksum": (tar(A)[:-8] + bytes(8), "cannot be unpacked"),
    "cut zip": (zip_()[:-30], "cannot be unpacked"),
    "a web page": (b"<html>", "neither"),
    "empty": (b"", "neither"),
}

HONEST = {
    "dots in names": (tar(member("p/..a/b../...", "A")), {"..a/b../...": "A"}),
    "dot components": (tgz(member("./", kind=tarfile.DIRTYPE), member("./package.json", "{}")), {}),
    "other scripts and spaces": (zip_(("p/文 档/é.md", "A")), {"文 档/é.md": "A"}),
    "pax name": (tar(member("p/" + "文" * 85, "A")), {"文" * 85: "A"}),
    "GNU name": (tar(member("p/" + "x" * 255, "A", format=GNU)), {"x" * 255: "A"}),
    "ustar prefix": (
        tar(member(f"p/{'d' * 90}/{'x' * 90}", "A", format=USTAR)),
        {f"{'d' * 90}/{'x' * 90}": "A"},
    ),
    "deep": (tar(member("p/" + "d/" * 62 + "x", "A")), {"d/" * 62 + "x": "A"}),
    "link": (tar(symlink("p/d/l", "../a"), A), {"a": "A", "d/l": "A"}),
    "link in zip": (zip_(("p/a", "A"), ("p/l", "a", LINK)), {"a": "A", "l": "A"}),
    "link to a folder": (tar(member("p/d/a", "A"), symlink("p/l", "d")), {"d/a": "A", "l/a": "A"}),
    "hard link": (tar(A, hard_link("p/d/h", "p/a")), {"a": "A", "d/h": "A"}),
    "similar names": (tar(member("p/e", "A"), member("p/\xe9", "B")), {"e": "A", "\xe9": "B"}),
    "packed twice": (tar(A, member("p/./a", "A")), {"a": "A"}),
    "agreeing pax size": (tar(member("p/a", "A", pax_headers={"size": "1"})), {"a": "A"}),
    "global comment": (tgz(extended("13 comment=x\n", tarfile.XGLTYPE), MANIFEST), {}),
    "old folders": (tar(member("p/d/", kind=tarfile.AREGTYPE), member("p/d/a", "A")), {"d/a": "A"}),
    "no end blocks": (gzip.compress(MANIFEST + A), {"a": "A"}),
    "padded": (tar(A, bytes(1 << 20)) + bytes(100), {"a": "A"}),
    "several gzip streams": (gzip.compress(MANIFEST) + tgz(A), {"a": "A"}),
    "compresses well": (tar(member("p/a", "0" * (8 << 20))), {"a": "0" * (8 << 20)}),
    "streamed zip64": (streamed_zip(), {"a": "A"}),
    "stored zip": (zip_(("p/d/", ""), ("p/d/a", "A"), method=zipfile.ZIP_STORED), {"d/a": "A"}),
    "macOS zip": (zip_(("__MACOSX/p/._a", "x"), ("p/.DS_Store", "x"), ("p/a", "A")), {"a": "A"}),
    "macOS litter beside the top folder": (zip_((".DS_Store", "x"), ("._p", "x")), {}),
    "macOS folder icon": (zip_(("p/Icon\r", ""), ("__MACOSX/p/._Icon\r", "x")), {}),
    "no top folder": (zipped(("package.json", "{}"), ("lib/a", "A")), {"lib/a": "A"}),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_archive_is_refused(site, case):
    archive, cause = HOSTILE[case]
    with pytest.raises(Refused, match=cause):
        take(site, archive)
    assert leftovers(site) == []


@pytest.mark.parametrize("case", HONEST)
def test_honest_archive_is_stored(site, case):
    archive, files = HONEST[case]
    assert contents(stored(site, archive)) == {"package.json": "{}"} | files


def test_archive_extraction_stays_inside_root(site):
    secret = write(site.root / "outside", {"secret": "SECRET"}) / "secret"
    up = "../" * 4  # from the tree being written, in the state folder, to the test's own folder
    for archive in (
        tar(member(f"p/{up}outside/new", "x")),
        zip_((f"p/{up}outside/new", "x")),
        tar(member(f"{secret.parent}/new", "x")),
        tar(symlink("p/l", secret.parent), member("p/l/new", "x")),
        tar(symlink("p/l", secret)),
        tar(hard_link("p/h", str(secret))),
    ):
        with pytest.raises(Refused, match=r"leads out|absolute|two different|link"):
            take(site, archive)
        assert contents(secret.parent) == {"secret": "SECRET"}
        assert leftovers(site) == []
    assert contents(stored(site, tar(member("p/outside/new", "x"))))["outside/new"] == "x"


def test_package_name_cannot_escape_root(site):
    write(site.folder, {"private/package.json": "{}", "private/key": "SECRET", "p/node_modules/@s/x/a": "A"})
    for name in (
        "../../private",
        "@s/../../../private",
        str(site.folder / "private"),
        "..",
        "@s/x/..",
        "a/b",
        "",
    ):
        write(site.folder, {"p/package.json": manifest("p", dependencies={name: "*"})})
        with pytest.raises(Refused, match=r"leads out|absolute|not a package name"):
            take(site, "./p")
        assert leftovers(site) == []
    # A package's own name is only ever text.
    write(site.folder, {"p/package.json": manifest("../../../escaped", dependencies={"@s/x": "*"})})
    assert contents(stored(site, "./p"))["node_modules/@s/x/a"] == "A"
    assert not list(site.root.rglob("escaped"))


def test_too_many_entries_are_refused(site):
    with pytest.raises(Refused, match="200,000 entries"):
        take(site, tar(member("p/d", kind=tarfile.DIRTYPE) * limits.MAX_ENTRIES))


def test_links_cannot_multiply_entries_without_bound(site, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 1000)

    def doubling(levels):
        links = (symlink(f"p/{n + 1}/{side}", f"../{n}") for n in range(levels) for side in "ab")
        return tar(member("p/0/x"), *links)

    with pytest.raises(Refused, match="entries"):
        take(site, doubling(30))
    assert len(contents(stored(site, doubling(3)))) == 16


def test_what_is_left_out_counts_each_time_that_a_link_leads_to_it(site, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 1000)

    def litter(links):
        files = (member(f"p/d/._{n}") for n in range(100))
        return tar(*files, *(symlink(f"p/{n}", "d") for n in range(links)))

    with pytest.raises(Refused, match="entries"):
        take(site, litter(100))
    assert contents(stored(site, litter(3))) == {"package.json": "{}"}


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_MANIFESTS_BYTES", 20_000, "package.json files"), ("MAX_NEEDS", 1000, "declare more than")],
)
def test_manifests_are_bounded_together(site, monkeypatch, limit, value, cause):
    monkeypatch.setattr(limits, limit, value)

    def sharing(count):
        names = [f"d{n}" for n in range(count)]
        return tgz(
            member("p/package.json", manifest("p", dependencies=dict.fromkeys(names, "*"))),
            member("p/shared", manifest("d", optionalDependencies={f"absent{n}": "*" for n in range(100)})),
            *(hard_link(f"p/node_modules/{name}/package.json", "p/shared") for name in names),
        )

    with pytest.raises(Refused, match=cause):
        take(site, sharing(30))
    assert len(contents(stored(site, sharing(3)))) == 5


def test_a_warning_from_the_parsers_process_is_no_part_of_its_answer(site, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(site.root / "missing.so"))  # the loader says so, and goes on
    assert contents(stored(site, tar(A)))["a"] == "A"


def test_parser_that_runs_out_of_time_is_stopped(site, monkeypatch):
    monkeypatch.setattr(limits, "UNPACK_SECONDS", 0.001)
    with pytest.raises(Refused, match="took more than"):
        take(site, tar())
    assert leftovers(site) == []


def test_no_owner_time_or_special_bit_is_kept(site):
    root = stored(
        site, tar(member("p/run", "#!/bin/sh", mode=0o6777, uid=12345, mtime=1), member("p/a", mode=0))
    )
    run = (root / "run").stat()
    assert (stat.S_IMODE(run.st_mode), stat.S_IMODE((root / "a").stat().st_mode)) == (0o555, 0o444)
    assert run.st_uid == root.stat().st_uid and run.st_mtime > 1


@given(st.text(st.sampled_from("a./\\@\0:é"), max_size=12))
def test_accepted_names_stay_under_their_root(name):
    for check in (contained, package_name):
        with suppress(Refused):
            assert Path("/no-such-root", check(name)).resolve().is_relative_to("/no-such-root")


def members_seen(data):
    contents = io.BytesIO()
    read_tar(io.BytesIO(data), spool := Spool(contents))
    return [(name.rstrip("/"), contents.getvalue()[at : at + size]) for name, _, at, size, _ in spool.members]


NAMES = st.text(st.sampled_from("ab文 /"), min_size=1, max_size=150).map(lambda name: f"p/{name}x")


@given(
    st.lists(st.tuples(NAMES, st.binary(max_size=1100)), max_size=4),
    st.sampled_from([GNU, tarfile.PAX_FORMAT]),
)
def test_tar_reader_reads_what_the_standard_library_writes(files, format):
    assert members_seen(b"".join(member(name, data, format=format) for name, data in files) + END) == files


@settings(max_examples=400)
@given(st.integers(0, 2047), st.binary(min_size=1, max_size=4))
def test_damaged_tar_is_refused_or_read_as_the_standard_library_reads_it(offset, noise):
    data = patched(member("p/" + "n" * 120, "first") + A + END, offset, noise)
    with suppress(BadArchive):
        seen = members_seen(data)
        with tarfile.open(fileobj=io.BytesIO(data)) as other:
            assert seen == [(info.name.rstrip("/"), other.extractfile(info).read()) for info in other]


@settings(max_examples=25)
@given(st.data())
def test_damaged_zip_is_refused_or_unchanged(site, data):
    archive = zip_(("p/a", "A" * 50))
    archive = patched(
        archive, data.draw(st.integers(0, len(archive) - 1)), data.draw(st.binary(min_size=1, max_size=2))
    )
    with suppress(GatewayError):
        assert contents(stored(site, archive)) == {"package.json": "{}", "a": "A" * 50}
