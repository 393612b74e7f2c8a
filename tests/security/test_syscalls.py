"""What native code can ask of the kernel, probed from inside the jail."""

import errno
import os
import signal
import struct

import pyseccomp
import pytest

from dshgate.sandbox_node.jail import kernel, seccomp
from tests.support.jail import WITHOUT, altered_launcher, python, python_spec, run_spec

MACHINE = os.uname().machine
# Written out here, so that adding one to the filter's table fails a test.
NEVER = """ptrace process_vm_readv process_vm_writev pidfd_open pidfd_getfd kcmp mount umount2 pivot_root chroot
    open_tree move_mount fsopen fsconfig fsmount mount_setattr unshare setns clone3 openat2 open_by_handle_at
    name_to_handle_at io_uring_setup io_uring_enter io_uring_register bpf perf_event_open userfaultfd keyctl
    add_key request_key shmget semget msgget mq_open memfd_create fallocate mknodat mlock personality capset
    setgroups sched_setscheduler sched_setattr ioprio_set splice vmsplice seccomp syslog init_module kexec_load
    reboot swapon fanotify_init execveat"""
# These would end, block or copy the prober; 335 and 336 are the kernel's own trampolines.
UNPROBED = "exit exit_group pause rt_sigreturn fork vfork clone futex"


def number(name, machine=MACHINE):
    return pyseccomp.resolve_syscall(getattr(pyseccomp.Arch, machine.upper()), name)


async def probe(site, numbers, **options):
    """Each call with nonsense arguments: any errno but ENOSYS shows that it reached the kernel."""
    answers = await python(site, f"report([syscall(n, *[-1] * 6) for n in {list(numbers)}])", **options)
    return dict(zip(numbers, answers, strict=True))


@pytest.mark.parametrize("may_spawn", [False, True])
async def test_every_call_outside_the_table_gets_enosys(site, may_spawn):
    rules = seccomp.rules(may_spawn)
    named = {number(name) for name, _, _ in rules}
    always = {number(name) for name, error, conditions in rules if not error and not conditions}
    numbers = sorted(set(range(600)) - {number(name) for name in UNPROBED.split()} - {335, 336})
    answers = await probe(site, numbers, may_spawn=may_spawn)
    assert {n for n in numbers if n not in named and answers[n] != "ENOSYS"} == set()
    assert {n for n in numbers if n in always and answers[n] == "ENOSYS"} == set()


async def test_the_dangerous_calls_are_stopped_by_the_filter_itself(site):
    numbers = [number(name) for name in NEVER.split()]
    assert set((await probe(site, numbers, may_spawn=True)).values()) == {"ENOSYS"}
    with altered_launcher(WITHOUT["seccomp"]):
        reached = [answer != "ENOSYS" for answer in (await probe(site, numbers)).values()]
    assert sum(reached) > len(numbers) * 3 / 4  # a kernel may be built without some


REFUSED = {
    "a Unix socket": "attempt(socket.socket, socket.AF_UNIX)",
    "a datagram pair": "attempt(socket.socketpair, socket.AF_UNIX, socket.SOCK_DGRAM)",
    "a uevent socket": "attempt(socket.socket, socket.AF_NETLINK, socket.SOCK_RAW, 15)",
    "a family with high bits": f"syscall({number('socket')}, 1 << 32 | socket.AF_UNIX, 1, 0)",
    "chmod setuid": "attempt(os.chmod, 'file', 0o4755)",
    "fchmod setgid": "attempt(os.fchmod, os.open('file', os.O_RDONLY), 0o2755)",
    "fchmodat setuid": "attempt(os.chmod, 'file', 0o4755, dir_fd=os.open('.', os.O_RDONLY))",
    "create setuid": "attempt(os.open, 'new', os.O_CREAT, 0o4755)",
    "tmpfile setuid": "attempt(os.open, '/tmp', os.O_TMPFILE | os.O_WRONLY, 0o4755)",
    "mknod setuid": "attempt(os.mknod, 'node', 0o104755)",
    "mkdir setgid": "attempt(os.mkdir, 'folder', 0o2755)",
    "a larger socket buffer": "attempt(socket.socket().setsockopt, socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)",
    "a lease": "attempt(fcntl.fcntl, os.open('file', os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK)",
    "a larger pipe": "attempt(fcntl.fcntl, os.pipe()[0], fcntl.F_SETPIPE_SZ, 1 << 17)",
    "an unlisted ioctl": "attempt(fcntl.ioctl, os.open('file', os.O_RDONLY), 2, bytes(4))",
    "shared anonymous memory": "attempt(mmap.mmap, -1, 4096, mmap.MAP_SHARED)",
    "hiding from the sampler": f"syscall({number('prctl')}, 4, 0, 0, 0, 0)",
    "pid 1's limits": "attempt(resource.prlimit, 1, resource.RLIMIT_NOFILE)",
    "no limit on piped core dumps": "attempt(resource.setrlimit, resource.RLIMIT_CORE, (0, 0))",
    "the same by the older call": f"syscall({number('setrlimit')}, resource.RLIMIT_CORE, bytes(16))",
    "a user namespace": f"syscall({number('unshare')}, {kernel.CLONE_NEWUSER})",
}
ALLOWED = [
    "attempt(socket.socket)",
    "attempt(socket.socketpair)",
    "attempt(os.chmod, 'file', 0o1755)",
    "attempt(os.open, 'plain', os.O_CREAT, 0o755)",
    "attempt(mmap.mmap, -1, 4096, mmap.MAP_PRIVATE)",
    "attempt(fcntl.flock, os.open('file', os.O_RDONLY), fcntl.LOCK_EX)",
    "attempt(resource.getrlimit, resource.RLIMIT_CORE)",
    "attempt(resource.setrlimit, resource.RLIMIT_NOFILE, (100, 100))",
]


async def attempts(site, expressions):
    code = f"import fcntl, mmap, resource, socket; open('file', 'w'); report([{', '.join(expressions)}])"
    return await python(site, code, files={"write": "./workspace"}, may_spawn=True)


async def test_arguments_are_filtered_with_landlock_off(site):
    with altered_launcher(WITHOUT["landlock"]):
        answers = dict(zip(REFUSED, await attempts(site, REFUSED.values()), strict=True))
        assert [name for name, answer in answers.items() if answer == "ok"] == []
        assert set(await attempts(site, ALLOWED)) == {"ok"}
    assert not any(path.stat().st_mode & 0o6000 for path in site.workspace.iterdir())
    with altered_launcher(*WITHOUT.values()):
        answers = dict(zip(REFUSED, await attempts(site, REFUSED.values()), strict=True))
        assert {name: answer for name, answer in answers.items() if answer != "ok"} == {}


async def test_a_clone_makes_a_process_only_with_exec_and_never_a_namespace(site):
    code = f"""
        def clone(flags):
            answer = syscall({number("clone")}, flags | 17, 0, 0, 0, 0)
            return answer if os.getpid() == 2 else os._exit(0)
        report([clone(0), clone({kernel.CLONE_NEWUSER})])"""
    assert await python(site, code) == ["EACCES", "ENOSYS"]
    assert await python(site, code, may_spawn=True) == ["ok", "ENOSYS"]


async def test_a_call_through_another_abi_is_fatal(site):
    status, _ = await run_spec(python_spec(site, f"syscall({0x40000000 | number('getpid')})"))
    assert status == (-signal.SIGSYS if MACHINE == "x86_64" else 0)  # x32; elsewhere merely unknown


def verdict(program, architecture, call, *arguments):
    """Runs the compiled filter as the kernel would."""
    data = struct.pack("<IIQ6Q", call, architecture, 0, *arguments, *[0] * (6 - len(arguments)))
    at = value = 0
    while True:
        code, if_true, if_false, k = struct.unpack_from("<HBBI", program, at * 8)
        at += 1
        if code == 0x06:
            return k
        if code in (0x20, 0x54):
            value = struct.unpack_from("<I", data, k)[0] if code == 0x20 else value & k
        elif code == 0x05:
            at += k
        else:
            at += if_true if {0x15: value == k, 0x25: value > k, 0x35: value >= k}[code] else if_false


@pytest.mark.parametrize("machine", kernel.NUMBERS)
@pytest.mark.parametrize("may_spawn", [False, True])
def test_the_compiled_filter_matches_its_table_on_each_architecture(machine, may_spawn):
    program, architecture = (
        seccomp.compile_filter(may_spawn, machine),
        getattr(pyseccomp.Arch, machine.upper()),
    )
    assert {name: number(name, machine) for name in kernel.NUMBERS[machine]} == kernel.NUMBERS[machine]
    for name, error, conditions in seccomp.rules(may_spawn):
        arguments = [sum(value for index, _, value in conditions if index == at) for at in range(6)]
        if number(name, machine) >= 0:  # aarch64 lacks the old path calls
            expected = pyseccomp.ERRNO(error) if error else pyseccomp.ALLOW
            assert verdict(program, architecture, number(name, machine), *arguments) == expected, name
    tiocsti = verdict(program, architecture, number("ioctl", machine), 0, 1 << 32 | 0x5412)
    assert tiocsti == pyseccomp.ERRNO(errno.ENOSYS)
    core = verdict(program, architecture, number("prlimit64", machine), 0, 4, 1 << 32)  # a pointer is 64 bits
    assert core == pyseccomp.ERRNO(errno.ENOSYS)
    assert verdict(program, pyseccomp.Arch.X86, 20) == pyseccomp.KILL_PROCESS
