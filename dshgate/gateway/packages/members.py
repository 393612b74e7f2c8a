"""What the tar and zip readers produce: a list of members, and their contents end to end in a spool."""

from io import BufferedIOBase, BufferedWriter, FileIO

from dshgate.gateway.packages import limits

FILE, FOLDER, SYMBOLIC_LINK, HARD_LINK = range(4)
Member = tuple[str, int, int, int, str]  # name, kind, offset, size, link target


class BadArchive(Exception):
    """The message says what is wrong with it."""


class Spool:
    def __init__(self, file: "BufferedWriter[FileIO]") -> None:
        self.members: list[Member] = []
        self.comment = ""  # `git archive` puts the commit there
        self._file = file
        self._bytes = 0
        self._index_bytes = 0

    def add(self, name: str, kind: int, target: str = "", size: int = 0) -> None:
        self.members.append((name, kind, self._bytes, size, target))
        self.count_index(len(name) + len(target))
        if len(self.members) > limits.MAX_ENTRIES:
            raise BadArchive(limits.TOO_MANY_ENTRIES)

    def add_file(self, name: str, stream: BufferedIOBase, size: int) -> None:
        """Takes exactly `size` bytes, so what a member declares is also what it produces."""
        if self._bytes + size > limits.MAX_BYTES:
            raise BadArchive(limits.TOO_MANY_BYTES)
        self.add(name, FILE, size=size)
        self._bytes += size
        while size:
            chunk = stream.read(min(size, limits.CHUNK_BYTES))
            if not chunk:
                raise BadArchive(f"the archive is cut short in {name[:200]!r}")
            self._file.write(chunk)
            size -= len(chunk)

    def count_index(self, size: int) -> None:
        self._index_bytes += size
        if self._index_bytes > limits.MAX_INDEX_BYTES:
            raise BadArchive(limits.TOO_MANY_INDEX_BYTES)
