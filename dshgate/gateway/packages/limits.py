"""The bounds on a package, from whatever source."""

MAX_ENTRIES = 200_000  # files, folders and links, dependencies included
MAX_BYTES = 2 << 30  # unpacked
MAX_DEPTH = 64  # folders in one path
MAX_NAME_BYTES = 255  # one component: Linux's NAME_MAX
MAX_PATH_BYTES = 3072  # leaves room under PATH_MAX for the store's own folders
MAX_LINK_STEPS = 512  # components looked up to resolve one path
MAX_MANIFEST_BYTES = 4 << 20  # one package.json
MAX_MANIFESTS_BYTES = 32 << 20  # all of them, which stay parsed in memory
MAX_HEADER_BYTES = 64 << 10  # one pax or GNU header in a tar
MAX_INDEX_BYTES = 128 << 20  # all of an archive's names and extended headers
UNPACK_MEMORY_BYTES = 1 << 30  # address space of the process that parses an archive
UNPACK_SECONDS = 300

MAX_DOWNLOAD_BYTES = 512 << 20
MAX_METADATA_BYTES = 64 << 20  # a registry's record of one package
DOWNLOAD_SECONDS = 300  # one whole download
SILENCE_SECONDS = 30
DOWNLOADS_AT_ONCE = 8
MAX_REDIRECTS = 5
MAX_PACKAGES = 5_000  # in one dependency tree
MAX_NEEDS = 200_000  # dependencies that they declare, installed or not
MAX_NESTING = 16  # `node_modules` within `node_modules`

CHUNK_BYTES = 1 << 20

TOO_MANY_ENTRIES = f"it has more than {MAX_ENTRIES:,} entries, the limit for a package"
TOO_MANY_BYTES = f"it is larger than {MAX_BYTES >> 30} GiB unpacked, the limit for a package"
TOO_MANY_PACKAGES = f"it needs more than {MAX_PACKAGES:,} packages, the limit for one plugin"
TOO_MANY_NEEDS = f"its packages declare more than {MAX_NEEDS:,} dependencies, the limit for one plugin"
TOO_MANY_MANIFEST_BYTES = f"its package.json files exceed {MAX_MANIFESTS_BYTES >> 20} MiB together"
TOO_MANY_INDEX_BYTES = f"its names and headers exceed {MAX_INDEX_BYTES >> 20} MiB"
