"""What a launcher in Python pays before any sandbox: for each line, it forks a pid 1, which forks the program."""

import os
import sys

import dshgate.sandbox_node.jail.launcher  # noqa: F401  # so that there is as much to copy

for _ in sys.stdin:
    if os.fork() == 0:
        if os.fork() == 0:
            os.execv(sys.argv[1], sys.argv[1:])
        os._exit(os.wait()[1])
    print(os.wait()[1], flush=True)
