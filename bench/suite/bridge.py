"""Two containers on a bridge, which share a directory, beside a lane within one namespace."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from . import programs
from .comparisons import Comparison, Run
from .harness import BenchError, Setup
from .programs import Sample

ONE_NAMESPACE = "rspreload, one namespace"


@contextlib.contextmanager
def namespace(*command: str) -> Iterator[int]:
    """Gives the pid of a process that stays in the namespaces which `command` makes."""
    with subprocess.Popen([*command, "sh", "-c", "echo; exec cat"],
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            raise BenchError("no network namespace can be made")
        yield holder.pid


def across_bridge(setup: Setup, run: Run) -> Sample:
    as_root = os.geteuid() == 0

    def entry(pid: int) -> list[str]:
        return ["nsenter", f"-t{pid}", "--net",
                *([] if as_root else ["--user", "--preserve-credentials"])]

    def configure(pid: int, script: str) -> None:
        subprocess.run([*entry(pid), "ip", "-batch", "-"], input=script, text=True, check=True)

    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        host = stack.enter_context(namespace("unshare", "-n" if as_root else "-rn"))
        configure(host, "link add name bridge0 up type bridge")
        entries = []
        for number in (1, 2):
            end = stack.enter_context(namespace(*entry(host), "unshare", "-n"))
            configure(host, f"link add name port{number} master bridge0 up type veth "
                            f"peer name eth0 netns {end}")
            configure(end, f"addr add 10.77.0.{number}/24 dev eth0\nlink set eth0 up")
            entries.append([*entry(end), "env", f"RS_RENDEZVOUS_DIR={directory}"])
        result = run(replace(setup, address="10.77.0.1", server_entry=entries[0],
                             client_entry=entries[1]))
    return result


def bridged(name: str, title: str, unit: str, target: float, run: Run) -> Comparison:
    return Comparison(f"bridge-{name}", f"Across a bridge: {title}", unit, target,
                      lambda setup: across_bridge(setup, run),
                      {ONE_NAMESPACE: lambda setup: run(replace(setup, preload=True))},
                      one_host_only=True)


BRIDGE = [
    bridged("redis1", "Redis GET, 1 client", "k/s", 5, lambda setup: programs.redis(setup, 1)),
    bridged("redis50", "Redis GET, 50 clients", "k/s", 3.5,
            lambda setup: programs.redis(setup, 50)),
    bridged("bulk", "iperf3", "Gbit/s", 3, programs.iperf3),
]
