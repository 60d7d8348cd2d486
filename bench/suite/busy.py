"""Work as servers really meet it: nothing pinned, more threads than cores, connections that end."""

import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from . import programs
from .comparisons import RING, Comparison, Run
from .harness import BenchError, Setup, client, free_port, server, wait_until
from .programs import Sample, find, sample

MIB = 1 << 20


def postgres_program(name: str) -> Path:
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if not found:
        raise BenchError(f"PostgreSQL's {name} is not installed")
    return found[-1]


def pgbench(setup: Setup, clients: int, read_only: bool) -> Sample:
    port = free_port()
    as_root = os.geteuid() == 0
    owner = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if as_root else []
    where = ["-h", setup.address, "-p", str(port), "-U", "bench", "postgres"]

    def run(*command: object) -> None:
        done = subprocess.run(list(map(str, command)), cwd="/", capture_output=True, text=True)
        if done.returncode != 0:
            raise BenchError(f"{command} failed:\n{done.stderr}")

    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "data")
        if as_root:
            shutil.chown(directory, 65534, 65534)
        run(*owner, postgres_program("initdb"), "-NA", "trust", "-U", "bench", "--no-locale", data)
        with server(setup, port, [*owner, postgres_program("postgres"), "-D", data, "-p", port,
                                  "-h", setup.address, "-k", "", "-F"], signal.SIGQUIT) as pid:
            wait_until(lambda: "ready" in (data / "postmaster.pid").read_text(), "PostgreSQL")
            run(postgres_program("pgbench"), "-i", "-s", 8, *where)
            outcome = client(setup, pid, [
                postgres_program("pgbench"), "-n", "-c", clients, "-j", min(clients, 2),
                "-T", setup.seconds, *(["-S"] if read_only else []),
                "--log", "--log-prefix", Path(directory, "times"), *where])
        times = sorted(int(line.split()[2]) for log in Path(directory).glob("times.*")
                       for line in log.read_text().splitlines())
    rate = float(find(r"tps = ([\d.]+)", outcome.text)[1])
    return sample(rate / 1e3, times[len(times) * 99 // 100], rate, len(times), outcome)


def unpinned(name: str, title: str, target: float, run: Run, unit: str = "k/s") -> Comparison:
    return Comparison(name, title, unit, target, lambda setup: run(replace(setup, pinned=False)),
                      one_host_only=True)


def synthetic(name: str, title: str, target: float, on_lane: bool = True,
              **work: int) -> Comparison:
    """A pausing client sets its own pace, so its figure is requests for each second of CPU."""
    def run(setup: Setup, **path: int) -> Sample:
        result = programs.requests(setup, **work, **path)
        if "pause_us" not in work or not result.cpu_us_per_message:
            return result
        return replace(result, value=1e3 / result.cpu_us_per_message)

    has_ring = not work.keys() & {"requests", "reply", "sessions"}
    return Comparison(name, title, "k/CPU s" if "pause_us" in work else "k/s", target, run,
                      {RING: lambda setup: run(setup, ring=1)} if has_ring else {},
                      on_lane=on_lane, one_host_only=True)


def nginx(name: str, title: str, target: float, load: programs.WebLoad) -> Comparison:
    return unpinned(name, f"nginx, 2 workers, {title}", target,
                    lambda setup: programs.nginx(setup, load))


BUSY = [
    unpinned("latency-free", "sockperf ping-pong, unpinned", 1, programs.sockperf_latency, "µs"),
    unpinned("rate-free", "sockperf throughput, unpinned", 1, programs.sockperf_rate, "M/s"),
    unpinned("bulk-free", "iperf3, unpinned", 1, programs.iperf3, "Gbit/s"),
    synthetic("threads4", "4 client threads", 8, clients=4),
    synthetic("threads32", "32 client threads", 3, clients=32),
    synthetic("threads256", "256 client threads", 2.5, clients=256),
    synthetic("processes32", "32 client processes", 2.5, clients=32, processes=1),
    synthetic("hogs1", "1 client beside two CPU hogs", 8, hogs=2),
    synthetic("hogs8", "8 clients beside two CPU hogs", 8, clients=8, hogs=2),
    synthetic("hog-work", "6 clients, 5 µs of server work, beside one hog", 1, clients=6, hogs=1,
              work_us=5),
    synthetic("work20", "4 clients, 20 µs of server work", 1.25, clients=4, work_us=20),
    synthetic("work100", "2 clients, 100 µs of server work", 1, clients=2, work_us=100),
    synthetic("apart20", "4 clients, 20 µs of work in another session", 1, clients=4, work_us=20,
              sessions=1),
    synthetic("apart32", "32 client processes, a session for each server", 1, clients=32,
              processes=1, sessions=2),
    *(synthetic(f"pause{pause}x{clients}", f"{who} {pause} µs", 1, clients=clients, pause_us=pause)
      for clients, who in ((1, "1 client that pauses"), (16, "16 clients that pause"))
      for pause in (20, 200)),
    synthetic("short1", "1 request a connection", 0.97, on_lane=False, requests=1),
    synthetic("short10", "10 requests a connection", 0.97, on_lane=False, requests=10),
    synthetic("short50", "50 requests a connection", 1.2, requests=50),
    synthetic("short100", "100 requests a connection, 8 threads", 1.5, requests=100, clients=8),
    synthetic("short130", "130 requests a connection, 8 processes", 1, on_lane=False,
              requests=130, clients=8, processes=1),
    synthetic("short300", "300 requests a connection, 8 threads", 2, requests=300, clients=8),
    synthetic("fetch1", "A connection for each 1.5 MB reply", 1, on_lane=False, requests=1,
              reply=1_500_000),
    synthetic("fetch8", "A connection for each 4 MB reply, 8 clients", 1.2, requests=1,
              reply=4_000_000, clients=8),
    synthetic("fork-fetch", "A process for each 1.5 MB reply, 8 clients", 1, on_lane=False,
              requests=1, reply=1_500_000, clients=8, processes=1),
    synthetic("replies", "1 MiB replies, 16 clients", 2.5, clients=16, reply=MIB),
    unpinned("pg1", "pgbench read-only, 1 client", 2, lambda setup: pgbench(setup, 1, True)),
    unpinned("pg8", "pgbench read-only, 8 clients", 1.1, lambda setup: pgbench(setup, 8, True)),
    unpinned("pg64", "pgbench read-only, 64 clients", 1.1, lambda setup: pgbench(setup, 64, True)),
    unpinned("pg-write", "pgbench with writes, 8 clients", 1.05,
             lambda setup: pgbench(setup, 8, False)),
    unpinned("redis500", "Redis GET, 500 clients", 3.5, lambda setup: programs.redis(setup, 500)),
    unpinned("lrange", "Redis LRANGE_300, 16 clients", 1.05,
             lambda setup: programs.redis(setup, 16, test="lrange_300")),
    nginx("nginx200", "200 connections", 2, programs.WebLoad(workers=2, connections=200)),
    nginx("sendfile", "1 MiB files by sendfile", 2.2, programs.WebLoad(workers=2, size=MIB)),
    nginx("nginx100", "100 requests a connection", 1.3, programs.WebLoad(workers=2, requests=100)),
]
