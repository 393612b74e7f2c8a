"""Reads ustar, pax and GNU tar in one pass, and refuses whatever two readers could disagree on.

The standard library's reader acts on a header's sizes before its caller can bound them, and takes a
damaged header for the archive's end.
"""

from io import BufferedIOBase

from dshgate.gateway.packages import limits
from dshgate.gateway.packages.members import FOLDER, HARD_LINK, SYMBOLIC_LINK, BadArchive, Spool

BLOCK = 512
_END = bytes(BLOCK)
_FILES = (b"0", b"\0", b"7")
_WITHOUT_CONTENTS = {b"1": HARD_LINK, b"2": SYMBOLIC_LINK, b"5": FOLDER}
_PAX, _PAX_GLOBAL = b"x", b"g"
_GNU_LONG = {b"L": b"path", b"K": b"linkpath"}
_OVERRIDES = (b"path", b"linkpath", b"size")
_EXTENSIONS = (_PAX, _PAX_GLOBAL, *_GNU_LONG)
_MAX_PADDING_BYTES = 16 << 20  # far above any blocking factor


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def _field(raw: bytes) -> bytes:
    return raw.partition(b"\0")[0]


def _number(raw: bytes) -> int:
    if raw[0] == 0x80:  # GNU's base 256
        return int.from_bytes(raw[1:])
    digits = raw.rstrip(b"\0 ").lstrip(b" ")  # after a NUL, some readers stop and others read on
    if digits.strip(b"01234567"):
        raise BadArchive("the archive has a damaged tar header")
    return int(digits or b"0", 8)


def _take(stream: BufferedIOBase, size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise BadArchive("the archive is cut short")
    return data


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records: dict[bytes, bytes] = {}
    start = 0
    while start < len(data):
        length = data[start : start + 8].partition(b" ")[0]
        end = start + int(length) if length.isdigit() else start
        key, equals, value = data[start + len(length) + 1 : end].partition(b"=")
        if end > len(data) or not equals or not value.endswith(b"\n") or key in records:
            raise BadArchive("the archive has a damaged pax header")
        if key.startswith(b"GNU.sparse."):
            raise BadArchive("the archive has a sparse file")
        records[key], start = value[:-1], end
    return records


def _extend(pending: dict[bytes, bytes], flag: bytes, data: bytes, spool: Spool) -> None:
    """Take in a header that describes the next member, or the whole archive."""
    records = {_GNU_LONG[flag]: data.rstrip(b"\0")} if flag in _GNU_LONG else _pax_records(data)
    overrides = {key: value for key, value in records.items() if key in _OVERRIDES}
    # Readers differ on which of two names wins, and on whether a pax size applies to the next header.
    twice = overrides.keys() & pending.keys() or b"size" in pending
    if twice or (flag == _PAX_GLOBAL and (overrides or pending)):
        raise BadArchive("the archive has extended headers that contradict each other")
    if flag == _PAX_GLOBAL:
        spool.comment = _text(records.get(b"comment", b""))
    pending |= overrides


def _read_member(
    header: bytes, size: int, pax: dict[bytes, bytes], stream: BufferedIOBase, spool: Spool
) -> None:
    raw = _field(header[:100])
    if header[257:263] == b"ustar\0" and header[345]:
        raw = _field(header[345:500]) + b"/" + raw
    name, flag = _text(pax.get(b"path", raw)), header[156:157]
    if b"size" in pax and pax[b"size"] != b"%d" % size:
        raise BadArchive(f"the archive gives two sizes for {name[:200]!r}")
    if flag in _FILES and name.endswith("/"):
        flag = b"5"  # how tar wrote folders before ustar
    if flag in _FILES:
        spool.add_file(name, stream, size)
        _take(stream, -size % BLOCK)
    elif flag not in _WITHOUT_CONTENTS:
        raise BadArchive(f"{name[:200]!r} is a device, a pipe or a sparse file (tar type {_text(flag)!r})")
    elif size:
        raise BadArchive(f"{name[:200]!r} is a link or a folder, yet has contents")
    else:
        spool.add(name, _WITHOUT_CONTENTS[flag], _text(pax.get(b"linkpath", _field(header[157:257]))))


def read_tar(stream: BufferedIOBase, spool: Spool) -> None:
    pending: dict[bytes, bytes] = {}
    while (header := stream.read(BLOCK)) and header != _END:
        checksum = header[148:156]
        if len(header) < BLOCK or _number(checksum) != sum(header) - sum(checksum) + 8 * ord(" "):
            raise BadArchive("the archive has a damaged tar header")
        flag, size = header[156:157], _number(header[124:136])
        if flag not in _EXTENSIONS:
            _read_member(header, size, pending, stream, spool)
            pending = {}
        elif size > limits.MAX_HEADER_BYTES:
            raise BadArchive(f"the archive has a header of more than {limits.MAX_HEADER_BYTES >> 10} KiB")
        else:
            spool.count_index(BLOCK + size)
            _extend(pending, flag, _take(stream, size + -size % BLOCK)[:size], spool)
    if pending:
        raise BadArchive("the archive is cut short")
    # Reading to the very end also makes gzip compare its checksum.
    padding = 0
    while rest := stream.read(limits.CHUNK_BYTES // 16):
        padding += len(rest)
        if rest.strip(b"\0") or padding > _MAX_PADDING_BYTES:
            raise BadArchive("the archive has more data after its end")
