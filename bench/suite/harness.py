"""Starts the two ends of a benchmark, and watches what they cost."""

import contextlib
import os
import shlex
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

SOURCE = Path(__file__).resolve().parents[2]


class BenchError(Exception):
    """A run that gave no figure."""


@dataclass(frozen=True)
class Setup:
    """Where and for how long things run. With `peer`, servers run through that command."""

    build: Path
    seconds: int
    server_cpu: int
    client_cpu: int
    address: str = "127.0.0.1"
    peer: Sequence[str] = ()
    preload: bool = False
    pinned: bool = True
    baseline: Path | None = None  # the build directory of another version
    library: Path | None = None  # the one whose library is preloaded, if it is not `build`
    # Commands that put each end in a network namespace.
    server_entry: Sequence[str] = ()
    client_entry: Sequence[str] = ()

    def wrap(self, command: Sequence[object]) -> list[str]:
        runner = [(self.library or self.build) / "scripts/rsocket-run"] if self.preload else []
        return [str(word) for word in [*runner, *command]]

    def on_cpu(self, cpu: int, command: Sequence[object]) -> list[str]:
        return [*(["taskset", "-c", str(cpu)] if self.pinned else []), *self.wrap(command)]


@dataclass
class Outcome:
    """A client's output, and what both ends used while it was busy."""

    text: str
    cores: float | None
    segments: int


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def tcp_segments(entry: Sequence[str] = ()) -> int:
    """The kernel's own count, which shows whether the bytes took a lane."""
    table = subprocess.check_output([*entry, "cat", "/proc/net/snmp"], text=True)
    names, values = (line.split() for line in table.splitlines() if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads. The clock is the one that clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2)


def machine_cpu_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def wait_until(ready: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 60
    while not ready():
        if time.monotonic() > deadline:
            raise BenchError(f"{what} did not start")
        time.sleep(0.02)


def contents(log: IO[str]) -> str:
    log.seek(0)
    return log.read()


def is_listening(setup: Setup, port: int) -> bool:
    """Makes no connection, since some servers take only one."""
    found = subprocess.run([*setup.peer, *setup.server_entry, "ss", "-Hltn", "sport", "=",
                            f":{port}"],
                           text=True, stdin=subprocess.DEVNULL, capture_output=True)
    if found.returncode != 0:
        raise BenchError(f"ss cannot list the server's sockets: {found.stderr}")
    return bool(found.stdout)


@contextlib.contextmanager
def server(setup: Setup, port: int, command: Sequence[object],
           stop: signal.Signals = signal.SIGKILL) -> Iterator[int | None]:
    """Runs a server until the block ends. Gives its pid, unless it is on another host."""
    words = [*setup.server_entry, *setup.on_cpu(setup.server_cpu, command)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(
            [*setup.peer, "bash"] if setup.peer else words,
            stdin=subprocess.PIPE, stdout=log, stderr=log, text=True) as process:
        assert process.stdin is not None
        try:
            if setup.peer:
                # The end of its input stops it, even if this script is killed.
                print(f"{shlex.join(words)} </dev/null & read -r; kill $!; wait",
                      file=process.stdin, flush=True)
            wait_until(lambda: process.poll() is not None or is_listening(setup, port),
                       str(command[0]))
            if process.poll() is not None:
                raise BenchError(f"{command[0]} did not start:\n{contents(log)}")
            yield None if setup.peer else process.pid
        finally:
            if not setup.peer:
                process.send_signal(stop)


def busy_cores(samples: list[tuple[float, float, float]]) -> float | None:
    """From (time, server CPU, client CPU). Set-up and sorting results keep only one end busy."""
    steps = [((b[1] - a[1]) / (b[0] - a[0]), (b[2] - a[2]) / (b[0] - a[0]))
             for a, b in zip(samples, samples[1:])]
    if not steps:
        return None
    busiest = max(server for server, _ in steps)
    return statistics.median(server + client for server, client in steps if server >= busiest / 2)


def client(setup: Setup, server_pid: int | None, command: Sequence[object]) -> Outcome:
    samples = []
    segments = tcp_segments(setup.client_entry)
    deadline = time.monotonic() + 60 + 10 * setup.seconds
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(
            [*setup.client_entry, *setup.on_cpu(setup.client_cpu, command)],
            stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise BenchError(f"{command[0]} hangs:\n{contents(log)}")
                if not setup.pinned:
                    samples.append((time.monotonic(), machine_cpu_seconds(), 0.0))
                elif server_pid is not None:
                    samples.append(
                        (time.monotonic(), cpu_seconds(server_pid), cpu_seconds(process.pid)))
                time.sleep(0.1)
        finally:
            process.kill()
        if process.returncode != 0:
            raise BenchError(f"{command[0]} ended with {process.returncode}:\n{contents(log)}")
        return Outcome(contents(log), busy_cores(samples),
                       tcp_segments(setup.client_entry) - segments)


def own_program(setup: Setup, name: str, *arguments: object) -> dict[str, float]:
    """Runs one of the programs in bench/, and returns its figures."""
    try:
        done = subprocess.run(setup.wrap([setup.build / "bench" / name, *arguments]), text=True,
                              stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
    except subprocess.TimeoutExpired as error:
        raise BenchError(f"{name} hangs") from error
    if done.returncode != 0:
        raise BenchError(f"{name} ended with {done.returncode}: {done.stderr}")
    return {key: float(value) for key, value in map(str.split, done.stdout.splitlines())}


def default_cpus() -> tuple[int, int]:
    """Two that are not threads of one core, if there are such."""
    allowed = sorted(os.sched_getaffinity(0))

    def core_of(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    apart = [cpu for cpu in allowed if core_of(cpu) != core_of(allowed[0])]
    return allowed[0], (apart or allowed[-1:])[0]
