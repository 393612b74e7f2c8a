"""The fork server. It has one thread, an empty environment and no descriptor but its socket.

Each request carries four descriptors: the spec, the jail's control socket, and the program's channel
and output. Every answer, a failure included, goes to that control socket.
"""

from __future__ import annotations

import gc
import marshal
import os
import resource
import signal
import socket
from contextlib import suppress

from dshgate.sandbox_node.jail import identity, init, kernel, mounts, seccomp
from dshgate.sandbox_node.jail.layer import Layer, LayerFailed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dshgate.sandbox_node.jail.spec import Spec


def _compile_filters() -> list[bytes] | str:
    """The filters without and with process creation, or why there are none."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        compiled: list[bytes] | str
        try:
            compiled = [seccomp.compile_filter(spawn, os.uname().machine) for spawn in (False, True)]
        except Exception as error:
            compiled = str(error)
        os.write(writer, marshal.dumps(compiled))
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        filters: list[bytes] | str = marshal.loads(pipe.read())
    return filters


class Launcher:
    def __init__(self) -> None:
        self._filters = _compile_filters()
        self._as_root = identity.is_host_root()

    def serve(self, gateway: socket.socket) -> None:
        while fds := socket.recv_fds(gateway, 1, 4)[1]:
            for fd in fds:
                os.set_inheritable(fd, False)
            spec_file, control_fd, channel, output = fds
            with open(spec_file, "rb") as file, socket.socket(fileno=control_fd) as control:
                try:
                    self._launch(marshal.loads(file.read()), control, channel, output)
                except LayerFailed as failure:
                    with suppress(OSError):  # the gateway may have given up
                        init.tell(control, ("failed", *failure.args))
                finally:
                    os.close(channel)
                    os.close(output)

    def _launch(self, spec: Spec, control: socket.socket, channel: int, output: int) -> None:
        if isinstance(self._filters, str):
            raise LayerFailed("libseccomp", 0, self._filters)
        program_filter = self._filters[spec["may_spawn"]]
        trees = mounts.copy_sources_as_root(spec["mounts"]) if self._as_root else {}
        mapped, mapping = os.pipe()
        try:
            with Layer("namespaces"):
                pid = kernel.clone(kernel.NAMESPACES)
            if pid == 0:
                try:
                    init.close_all_but(0, 1, 2, 3, mapped, control.fileno(), channel, output, *trees.values())
                    if os.read(mapped, 1):
                        passed = init.build(spec, trees, self._as_root)
                        program = init.start(spec, program_filter, control, channel, output)
                        init.tell(control, ("ready",), passed)
                        init.watch(control, program)
                except LayerFailed as failure:
                    init.tell(control, ("failed", *failure.args))
                finally:
                    os._exit(0)
            with Layer("identity"):
                identity.write_proc(pid, "oom_score_adj", "1000")
                identity.map_sandbox(pid, self._as_root)
            os.write(mapping, b"!")
        finally:
            for fd in (mapped, mapping, *trees.values()):
                os.close(fd)


def main() -> None:
    """The gateway's socket arrives as stdin."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # pid 1 gets only the signals that it has handlers for
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0o022)
    ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))  # one for each mount
    os.dup(1)  # takes descriptor 3, so that none that a jail is given lands there
    launcher = Launcher()
    gc.freeze()  # a collection would dirty every page that the jails share
    launcher.serve(socket.socket(fileno=0))
