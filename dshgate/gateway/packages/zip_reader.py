"""Reads a zip by its central directory, and refuses one whose local headers tell another story."""

import stat
import struct
import zipfile
from io import BufferedIOBase, BufferedReader
from typing import cast

from dshgate.gateway.packages import limits
from dshgate.gateway.packages.members import FOLDER, SYMBOLIC_LINK, BadArchive, Spool

_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_ENCRYPTED, _SIZES_FOLLOW = 0x1, 0x8
_IN_ZIP64_FIELD = 0xFFFFFFFF
_DESCRIPTOR_BYTES = (12, 16, 20, 24)  # with or without a signature, and 32 or 64 bits


def _check_local_header(file: BufferedReader, info: zipfile.ZipInfo, next_offset: int) -> None:
    """A reader that streams sees only these. Members must also fill the file, with no gap or overlap."""
    file.seek(info.header_offset)
    _, flags, method, crc, packed, size, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(
        file.read(_LOCAL_HEADER.size)
    )
    name = file.read(name_bytes).decode(errors="surrogateescape")
    gap = next_offset - (file.tell() + extra_bytes + info.compress_size)
    unstated = (0, _IN_ZIP64_FIELD) if flags & _SIZES_FOLLOW else (_IN_ZIP64_FIELD,)
    claims = ((crc, info.CRC), (packed, info.compress_size), (size, info.file_size))
    if (
        (name, method) != (info.filename, info.compress_type)
        or any(local != central and local not in unstated for local, central in claims)
        or gap not in (_DESCRIPTOR_BYTES if flags & _SIZES_FOLLOW else (0,))
    ):
        raise BadArchive(f"the archive's headers disagree about {info.orig_filename[:200]!r}")


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, spool: Spool) -> None:
    name, kind = info.filename, stat.S_IFMT(info.external_attr >> 16)
    if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadArchive(f"{name[:200]!r} is encrypted, or compressed with something other than deflate")
    if name.endswith("/"):
        if info.file_size:
            raise BadArchive(f"{name[:200]!r} is a folder, yet has contents")
        spool.add(name, FOLDER)
        return
    with archive.open(info) as stream:
        if kind == stat.S_IFLNK and info.file_size <= limits.MAX_PATH_BYTES:
            spool.add(name, SYMBOLIC_LINK, stream.read().decode(errors="surrogateescape"))
        elif kind in (0, stat.S_IFREG):
            spool.add_file(name, cast(BufferedIOBase, stream), info.file_size)
        else:
            raise BadArchive(f"{name[:200]!r} is a device, a socket or a pipe, not a file")


def read_zip(file: BufferedReader, spool: Spool) -> None:
    # Most archivers write UTF-8 names without setting the flag that says so.
    with zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
        infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
        if len(infos) > limits.MAX_ENTRIES:
            raise BadArchive(limits.TOO_MANY_ENTRIES)
        if sum(info.file_size for info in infos) > limits.MAX_BYTES:
            raise BadArchive(limits.TOO_MANY_BYTES)
        offsets = [*(info.header_offset for info in infos), archive.start_dir]
        if offsets[0] != 0:
            raise BadArchive("the archive has data before its first listed member")
        for info, next_offset in zip(infos, offsets[1:], strict=True):
            _check_local_header(file, info, next_offset)
            _read_member(archive, info, spool)
