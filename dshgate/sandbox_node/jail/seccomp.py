"""The system call allow-list, as data. Whatever it does not name gets ENOSYS; another ABI is killed.

That covers calls whose flags sit behind a pointer (clone3, openat2), io_uring, mounts, namespaces,
ptrace, keyrings, BPF, and what hides memory or takes disk at a stroke (SysV IPC, memfd_create,
fallocate). Conditions list the permitted values, never the forbidden ones.
"""

import errno
import os

from dshgate.sandbox_node.jail.kernel import NAMESPACES, memfd_create

Condition = tuple[int, int, int]  # argument, mask, value
Rule = tuple[str, int, tuple[Condition, ...]]  # call, errno or ALLOW, conditions that must all hold
ALLOW = 0
_INT = 0xFFFFFFFF  # the kernel reads only these bits of an int
_POINTER = (1 << 64) - 1

_ALWAYS = {
    "memory": """brk madvise membarrier mincore mprotect mremap msync munmap pkey_alloc pkey_free
        pkey_mprotect""",
    "descriptors": """close close_range dup dup2 dup3 eventfd eventfd2 pipe pipe2 flock lseek read readv
        pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 sendfile copy_file_range fadvise64
        fsync fdatasync ftruncate""",
    "paths": """access faccessat faccessat2 chdir fchdir getcwd getdents getdents64 stat lstat fstat
        newfstatat statx statfs fstatfs readlink readlinkat link linkat symlink symlinkat rename renameat
        renameat2 rmdir unlink unlinkat truncate umask utime utimes utimensat futimesat getxattr lgetxattr
        fgetxattr listxattr llistxattr flistxattr inotify_init inotify_init1 inotify_add_watch
        inotify_rm_watch""",
    # With one id mapped and no capability, these succeed only where they change nothing.
    "owners": "chown fchown lchown fchownat setuid setgid setreuid setregid setresuid setresgid",
    "waiting": """epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 poll ppoll select
        pselect6 futex nanosleep clock_nanosleep pause sched_yield restart_syscall wait4 waitid""",
    "time": """alarm clock_getres clock_gettime getitimer setitimer gettimeofday time times timer_create
        timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
        timerfd_settime""",
    # The pid namespace bounds whom a signal can reach.
    "signals": """kill tgkill tkill rt_sigaction rt_sigpending rt_sigprocmask rt_sigreturn rt_sigsuspend
        rt_sigtimedwait sigaltstack signalfd signalfd4""",
    # Landlock decides what may be executed.
    "self": """arch_prctl capget execve exit exit_group getcpu getegid geteuid getgid getgroups getpgid
        getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid gettid
        getuid rseq sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getparam
        sched_getscheduler set_robust_list set_tid_address setpgid setsid sysinfo uname""",
    # Node's pipes are socket pairs, so the limit is on which sockets can be made, not on their use.
    "sockets": """accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto shutdown""",
}

_IOCTLS = {
    "TCGETS": 0x5401,
    "TCGETS2": 0x802C542A,
    "TIOCGPGRP": 0x540F,
    "TIOCGWINSZ": 0x5413,
    "FIONREAD": 0x541B,
    "FIONBIO": 0x5421,
    "FIONCLEX": 0x5450,
    "FIOCLEX": 0x5451,
    "SIOCGIFNAME": 0x8910,
    "SIOCGIFINDEX": 0x8933,
}
# Duplicates, flags and locks. Not leases, which stall the host's opens, nor larger pipes.
_FCNTLS = (0, 1, 2, 3, 4, 5, 6, 7, 36, 37, 38, 1030, 1032)
_PRCTLS = {
    "PR_SET_PDEATHSIG": 1,
    "PR_GET_DUMPABLE": 3,
    "PR_SET_NAME": 15,
    "PR_GET_NAME": 16,
    "PR_GET_SECCOMP": 21,
    "PR_CAPBSET_READ": 23,
    "PR_GET_SECUREBITS": 27,
    "PR_SET_NO_NEW_PRIVS": 38,
    "PR_GET_NO_NEW_PRIVS": 39,
}
# All but RLIMIT_CORE: lowered from 1 to 0, it would let a crash feed the host's piped core handler.
_RLIMITS = (0, 1, 2, 3, *range(5, 16))
# Where the mode is. Under root a new file is root's on the host, so a set-id bit would be an escape.
_MODE_ARGUMENT = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "creat": 1, "mkdir": 1, "mkdirat": 2}
_OPEN_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
_SETUID, _SETGID = 0o4000, 0o2000
_CREATING = 0o100 | 0o20000000  # O_CREAT, O_TMPFILE
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_SOCK_STREAM, _SOCK_DGRAM, _SOCK_TYPE = 1, 2, 0xF
_TRANSPORTS = ((_SOCK_STREAM, 0), (_SOCK_STREAM, 6), (_SOCK_DGRAM, 0), (_SOCK_DGRAM, 17))  # TCP, UDP
_SOL_SOCKET, _PROTOCOL_LEVELS = 1, (0, 6, 17, 41, 270)  # IP, TCP, UDP, IPv6, netlink
# Address reuse, broadcast, keep-alive, lingering and timeouts. Not buffer sizes, nor packet filters.
_SOCKET_OPTIONS = (2, 6, 9, 10, 13, 15, 20, 21, 29)
_MAP_SHARED, _MAP_ANONYMOUS, _MAP_HUGETLB = 1, 0x20, 0x40000
_CLONE_THREAD = 0x10000


def _allow(name: str, *conditions: Condition) -> Rule:
    return name, ALLOW, conditions


def _refuse(name: str, error: int, *conditions: Condition) -> Rule:
    """The same outcome as leaving it out, with an errno that programs know how to report."""
    return name, error, conditions


def _file_rules() -> list[Rule]:
    rules = []
    for name, mode in _MODE_ARGUMENT.items():
        rules.append(_allow(name, (mode, _SETUID | _SETGID, 0)))
        rules += [_refuse(name, errno.EPERM, (mode, bit, bit)) for bit in (_SETUID, _SETGID)]
    for name, flags in _OPEN_FLAGS_ARGUMENT.items():
        rules += [_allow(name, (flags, _CREATING, 0)), _allow(name, (flags + 1, _SETUID | _SETGID, 0))]
    rules += [_refuse(f"{kind}setxattr", errno.EOPNOTSUPP) for kind in ("", "l", "f")]
    rules += [_allow("ioctl", (1, _INT, request)) for request in _IOCTLS.values()]
    return rules + [_allow("fcntl", (1, _INT, command)) for command in _FCNTLS]


def _socket_rules() -> list[Rule]:
    return [
        *(
            _allow("socket", (0, _INT, family), (1, _SOCK_TYPE, kind), (2, _INT, protocol))
            for family in (_AF_INET, _AF_INET6)
            for kind, protocol in _TRANSPORTS
        ),
        _allow("socket", (0, _INT, _AF_NETLINK), (2, _INT, 0)),  # NETLINK_ROUTE, to list its own interfaces
        _refuse("socket", errno.EACCES, (0, _INT, _AF_UNIX)),  # Landlock would not stop `connect`
        *(_allow("setsockopt", (1, _INT, level)) for level in _PROTOCOL_LEVELS),
        *(_allow("setsockopt", (1, _INT, _SOL_SOCKET), (2, _INT, option)) for option in _SOCKET_OPTIONS),
        # A datagram pair could be pointed at another socket.
        _allow("socketpair", (0, _INT, _AF_UNIX), (1, _SOCK_TYPE, _SOCK_STREAM)),
    ]


def _process_rules(may_spawn: bool) -> list[Rule]:
    rules = [
        *(_allow("prctl", (0, _INT, option)) for option in _PRCTLS.values()),
        # Its own limits, not pid 1's: to read any, or to lower one of those listed.
        _allow("prlimit64", (0, _INT, 0), (2, _POINTER, 0)),
        *(_allow("prlimit64", (0, _INT, 0), (1, _INT, limit)) for limit in _RLIMITS),
        _allow("setpriority", (0, _INT, 0), (1, _INT, 0)),
        # Shared anonymous pages can be kept without being mapped, where no sample sees them.
        _allow("mmap", (3, _MAP_ANONYMOUS | _MAP_HUGETLB, 0)),
        _allow("mmap", (3, _MAP_SHARED | _MAP_HUGETLB, 0)),
    ]
    if may_spawn:
        return [*rules, _allow("clone", (0, NAMESPACES, 0)), _allow("fork"), _allow("vfork")]
    # Node hands EACCES to the plugin as an ordinary spawn error; it would throw most others.
    return [
        *rules,
        _allow("clone", (0, NAMESPACES | _CLONE_THREAD, _CLONE_THREAD)),
        _refuse("clone", errno.EACCES, (0, NAMESPACES | _CLONE_THREAD, 0)),
        _refuse("fork", errno.EACCES),
        _refuse("vfork", errno.EACCES),
    ]


def rules(may_spawn: bool) -> list[Rule]:
    always = [_allow(name) for names in _ALWAYS.values() for name in names.split()]
    return always + _file_rules() + _socket_rules() + _process_rules(may_spawn)


def compile_filter(may_spawn: bool, machine: str) -> bytes:
    import pyseccomp  # it brings in half the standard library, so the launcher calls this in a child

    compiler = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.ENOSYS))
    architecture = getattr(pyseccomp.Arch, machine.upper())
    if machine != os.uname().machine:
        compiler.add_arch(architecture)
        compiler.remove_arch(pyseccomp.Arch.NATIVE)
    compiler.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    compiler.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)  # a binary tree: quicker to load and to run
    for name, error, conditions in rules(may_spawn):
        arguments = [pyseccomp.Arg(index, pyseccomp.MASKED_EQ, *bits) for index, *bits in conditions]
        compiler.add_rule(pyseccomp.ERRNO(error) if error else pyseccomp.ALLOW, name, *arguments)
    with open(memfd_create("filter"), "w+b") as file:
        compiler.export_bpf(file)
        file.seek(0)
        return file.read()
