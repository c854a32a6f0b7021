"""Blocks a system call, as a container's seccomp profile may.

`python seccomp.py ACTION CALL,... COMMAND...` runs a command with these calls blocked.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

# On x86-64, and on the architectures that use the kernel's generic table.
NUMBERS = {
    "epoll_create1": (291, 20),
    "eventfd2": (290, 19),
    "getcpu": (309, 168),
    "memfd_create": (319, 279),
    "perf_event_open": (298, 241),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "prctl": (157, 167),
    "process_vm_readv": (310, 270),
    "ptrace": (101, 117),
    "recvmsg": (47, 212),
    "sched_setattr": (314, 274),
    "sendmsg": (46, 211),
    "setpgid": (109, 154),
    "setsid": (112, 157),
    "signalfd4": (289, 74),
    "socketpair": (53, 199),
}
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ACTIONS = {"FAIL": 0x0005_0000 | errno.EPERM, "TRAP": 0x0003_0000, "KILL": 0x8000_0000}
ALLOW = 0x7FFF_0000


def number(call: str) -> int:
    return NUMBERS[call][platform.machine() != "x86_64"]


def block(call: str, action: str = "FAIL") -> None:
    """For this thread, and for all that it starts."""
    steps = [
        (LOAD, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, number(call)),
        (RETURN, 0, 0, ACTIONS[action]),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(PR_SET_SECCOMP, MODE_FILTER, program, 0, 0) == 0


class Calling:
    """Makes the call `getcpu` in sample 3, or while it is built."""

    def __init__(self, in_build: bool = False) -> None:
        if in_build:
            self[3]

    def __len__(self) -> int:
        return 10

    def __getitem__(self, index: int) -> int:
        if index == 3:
            ctypes.CDLL(None).syscall(number("getcpu"), None, None, None)
        return index


if __name__ == "__main__":
    _, action, calls, *command = sys.argv
    for call in calls.split(","):
        block(call, action)
    os.execv(command[0], command)
