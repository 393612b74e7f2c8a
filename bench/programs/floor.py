"""The least that `dshgate call` could take: load the libraries, validate one value, and then run the arguments."""

import importlib
import subprocess
import sys

from dshgate.gateway import startup

with startup.loading():
    for library in ("argparse", "asyncio", "hashlib", "jsonschema_rs", "orjson", "yaml"):
        importlib.import_module(library)
    from pydantic import Field, create_model

    create_model("Policy", version=(int, Field(1))).model_validate({})

startup.leave(subprocess.run(sys.argv[1:]).returncode)
