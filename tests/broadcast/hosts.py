"""Two hosts on one machine: network namespaces that a veth pair joins."""

import ctypes
import os
import shutil
import subprocess

import pytest

from harness import run_ranks, wait_until

ADDRESSES, INTERFACE = ("10.0.0.1", "10.0.0.2"), "link0"
CLONE_NEWNET, CLONE_NEWUTS = 0x40000000, 0x04000000


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True).stdout


def _has_namespaces(*_):
    """Tried in a process that is thrown away."""
    if not shutil.which("ip") or ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return False
    return not subprocess.run(["ip", "link", "add", "type", "veth"], capture_output=True).returncode


def need_two_hosts():
    if run_ranks(_has_namespaces, 1, init=False) != [True]:
        pytest.skip("needs iproute2 and the right to make network namespaces")


def move_to_host(rank, store):
    """Ranks 0 and 1 go to host 0, and all others to host 1. Gives the host."""
    libc, host = ctypes.CDLL(None), int(rank >= 2)
    if rank == 2 * host:
        assert libc.unshare(CLONE_NEWNET) == 0
        store.set(f"made {host}", str(os.getpid()))
        if host == 0:
            far = int(store.get("made 1"))
            ip(f"link add {INTERFACE} type veth peer name {INTERFACE} netns {far}")
            store.set("linked", "")
        store.wait(["linked"])
        ip(f"addr add {ADDRESSES[host]}/24 dev {INTERFACE}")
        ip(f"link set {INTERFACE} up")
        ip("link set lo up")
        store.set(f"up {host}", "")
    store.wait(["up 0", "up 1"])
    with open(f"/proc/{int(store.get(f'made {host}'))}/ns/net") as namespace:
        assert libc.setns(namespace.fileno(), CLONE_NEWNET) == 0
    wait_until(lambda: b"state UP" in ip(f"link show {INTERFACE}"))
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    return host


def name_host(name):
    """For this process alone."""
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWUTS) == 0
    assert libc.sethostname(name.encode(), len(name)) == 0
