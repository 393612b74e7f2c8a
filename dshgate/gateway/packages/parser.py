"""The process that parses one archive: stdin is the archive, stdout the spool, stderr the answer.

It makes no file and uses no name. It starts for every archive, so it imports little.
"""

import marshal
import resource
import sys
from io import BufferedReader, BufferedWriter, FileIO

from dshgate.gateway.packages import limits
from dshgate.gateway.packages.members import BadArchive, Spool
from dshgate.gateway.packages.tar_reader import read_tar


def read_archive(file: BufferedReader, spool: Spool) -> None:
    magic = file.peek(2)[:2]
    if magic == b"\x1f\x8b":
        import gzip

        read_tar(BufferedReader(gzip.GzipFile(fileobj=file), limits.CHUNK_BYTES // 16), spool)
    elif magic == b"PK":
        from dshgate.gateway.packages.zip_reader import read_zip

        read_zip(file, spool)
    else:
        raise BadArchive("it is neither a gzipped tar nor a zip archive")


def _lower_limit(kind: int, value: int) -> None:
    current = resource.getrlimit(kind)[0]
    if current == resource.RLIM_INFINITY or current > value:
        resource.setrlimit(kind, (value, value))


def main() -> None:
    _lower_limit(resource.RLIMIT_AS, limits.UNPACK_MEMORY_BYTES)
    _lower_limit(resource.RLIMIT_CPU, limits.UNPACK_SECONDS)
    try:
        with open(0, "rb") as archive, BufferedWriter(FileIO(1, "w"), limits.CHUNK_BYTES) as contents:
            spool = Spool(contents)
            read_archive(archive, spool)
    except BadArchive as error:
        sys.exit(str(error))
    except UnicodeDecodeError as error:
        name = error.object.decode(errors="backslashreplace")[:200]
        sys.exit(f"the name {name!r} is not UTF-8; unpack the archive where it was made, and add the folder")
    except MemoryError:
        sys.exit(f"reading the archive takes more than {limits.UNPACK_MEMORY_BYTES >> 20} MiB of memory")
    except Exception as error:  # gzip, zlib, zipfile and struct each have their own, and so has a full disk
        sys.exit(f"the archive cannot be unpacked: {error}")
    # The NUL parts it from whatever the loader or the interpreter has had to say.
    sys.stderr.buffer.write(b"\0" + marshal.dumps((spool.members, spool.comment)))
