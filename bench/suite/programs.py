"""One run of each real program, turned into figures."""

import csv
import json
import re
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .harness import (BenchError, Outcome, Setup, client, free_port, own_program, server,
                      tcp_segments)

SMALL = 64
BULK = 128 * 1024  # iperf3's default


@dataclass
class Sample:
    """A message is one write of a stream, or one request with its reply."""

    value: float
    p99_us: float | None = None
    cpu_us_per_message: float | None = None
    tcp_segments_per_message: float | None = None


def sample(value: float, p99_us: float | None, rate: float, count: float, run: Outcome) -> Sample:
    if not rate or not count:
        raise BenchError(f"no message got through:\n{run.text}")
    return Sample(value, p99_us, run.cores and run.cores / rate * 1e6, run.segments / count)


def find(pattern: str, text: str) -> re.Match[str]:
    match = re.search(pattern, text)
    if match is None:
        raise BenchError(f"no figure like '{pattern}' in:\n{text}")
    return match


def sockperf(setup: Setup, *arguments: object) -> Outcome:
    port = free_port()
    where = ["--tcp", "-i", setup.address, "-p", port]
    with server(setup, port, ["sockperf", "server", *where]) as pid:
        return client(setup, pid, ["sockperf", *arguments, *where, "-m", SMALL,
                                   "-t", setup.seconds])


def sockperf_latency(setup: Setup) -> Sample:
    # sockperf sizes its table of times from --mps, and by default overruns it at 600,000 a second.
    run = sockperf(setup, "ping-pong", "--mps", 6_000_000)
    median, p99 = (float(find(rf"percentile {rank}\.000 = +([\d.]+)", run.text)[1])
                   for rank in (50, 99))
    valid = find(r"Valid Duration\] RunTime=([\d.]+) sec; SentMessages=(\d+)", run.text)
    count = int(find(r"Total Run\].*?SentMessages=(\d+)", run.text)[1])
    return sample(median, p99, int(valid[2]) / float(valid[1]), count, run)


def sockperf_rate(setup: Setup) -> Sample:
    run = sockperf(setup, "throughput")
    rate = float(find(r"Message Rate is (\d+)", run.text)[1])
    return sample(rate / 1e6, None, rate, rate * setup.seconds, run)


def iperf3(setup: Setup) -> Sample:
    port = free_port()
    with server(setup, port, ["iperf3", "-s", "-B", setup.address, "-p", port]) as pid:
        run = client(setup, pid, ["iperf3", "-c", setup.address, "-p", port, "-t", setup.seconds,
                                  "--json"])
    try:
        received = json.loads(run.text)["end"]["sum_received"]
    except (ValueError, KeyError) as error:
        raise BenchError(f"iperf3 gave no result:\n{run.text}") from error
    bits = received["bits_per_second"]
    return sample(bits / 1e9, None, bits / 8 / BULK, received["bytes"] / BULK, run)


# The machine's speed drifts by more than the library costs here, so runs are short and many.
CONNECTIONS_A_SECOND = 1500  # of --seconds


def redis(setup: Setup, clients: int, keep_alive: bool = True, unix: bool = False,
          test: str = "get") -> Sample:
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "socket")
        serve = ["redis-server", "--bind", setup.address, "--port", port, "--save", "",
                 "--protected-mode", "no", *(["--unixsocket", path] if unix else [])]
        where = ["-s", path] if unix else ["-h", setup.address, "-p", port]

        def get(pid: int | None, count: int) -> Sample:
            run = client(setup, pid, ["redis-benchmark", *where, "-t", test, "-c", clients,
                                      "-k", int(keep_alive), "-n", count, "--csv"])
            row = next(csv.reader([find(f'"{test.upper()}.*', run.text)[0]]))
            return sample(float(row[1]) / 1e3, float(row[6]) * 1e3, float(row[1]), count, run)

        with server(setup, port, serve) as pid:
            if not keep_alive:
                return get(pid, CONNECTIONS_A_SECOND * setup.seconds)
            # It takes a count rather than a time, so a short run finds the count.
            thousands = get(pid, 100_000 if clients > 1 and test == "get" else 20_000).value
            return get(pid, int(thousands * 1e3 * setup.seconds))


NGINX_CONFIG = """
daemon off;
{processes};
pid nginx.pid;
events {{}}
http {{
    access_log off;
    keepalive_requests {load.requests};
    sendfile {sendfile};
    open_file_cache max=10;
    {temporary_paths}
    server {{ listen {address}:{port}; root .; }}
}}
"""


@dataclass(frozen=True)
class WebLoad:
    workers: int = 0  # each has a wrk thread; with none, one process does everything
    connections: int = 10
    requests: int = 1_000_000_000  # on each
    size: int = 612


def nginx(setup: Setup, load: WebLoad = WebLoad()) -> Sample:
    port = free_port()
    # A second host sees the build directory too.
    with tempfile.TemporaryDirectory(dir=setup.build if setup.peer else None) as directory:
        paths = " ".join(f"{kind}_temp_path .;"
                         for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        processes = f"worker_processes {load.workers}" if load.workers else "master_process off"
        Path(directory, "nginx.conf").write_text(NGINX_CONFIG.format(
            processes=processes, load=load, sendfile="on" if load.size > BULK else "off",
            temporary_paths=paths, address=setup.address, port=port))
        Path(directory, "file").write_text("x" * load.size)
        Path(directory).chmod(0o755)
        with server(setup, port, ["nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr"],
                    signal.SIGTERM) as pid:
            run = client(setup, pid, ["wrk", "-t", max(load.workers, 1), "-c", load.connections,
                                      f"-d{setup.seconds}s", "--latency",
                                      f"http://{setup.address}:{port}/file"])
    if "Non-2xx" in run.text or "Socket errors" in run.text:
        raise BenchError(f"wrk met errors:\n{run.text}")
    rate = float(find(r"Requests/sec: +([\d.]+)", run.text)[1])
    p99 = find(r"99% +([\d.]+)(us|ms|s)", run.text)
    return sample(rate / 1e3, float(p99[1]) * {"us": 1, "ms": 1e3, "s": 1e6}[p99[2]], rate,
                  int(find(r"(\d+) requests in", run.text)[1]), run)


def requests(setup: Setup, **work: int) -> Sample:
    segments = tcp_segments()
    figures = own_program(setup, "requests", f"seconds={setup.seconds}",
                          *(f"{name}={number}" for name, number in work.items()))
    return Sample(figures["rate"] / 1e3, figures["p99_us"], figures["cpu_us"],
                  (tcp_segments() - segments) / figures["count"])


def spinning_ring(setup: Setup) -> Sample:
    """One way, as sockperf reports it."""
    figures = own_program(setup, "requests", f"seconds={setup.seconds}", "ring=2",
                          f"server_cpu={setup.server_cpu}", f"client_cpu={setup.client_cpu}")
    return Sample(figures["p50_us"] / 2, figures["p99_us"] / 2, figures["cpu_us"])


def stream_value(rate: float, size: int) -> float:
    """Millions of small messages a second, or Gbit/s of large ones."""
    return rate / 1e6 if size == SMALL else rate * size * 8 / 1e9


def unix_pair(setup: Setup, mode: str, size: int) -> Sample:
    figures = own_program(setup, "unix-pair", mode, size, setup.seconds, setup.server_cpu,
                          setup.client_cpu)
    value = figures["p50_us"] if mode == "ping-pong" else stream_value(figures["rate"], size)
    return Sample(value, figures.get("p99_us"), figures["cpu_us"])


def ucx(setup: Setup, test: str, size: int, *options: object) -> tuple[list[float], Outcome]:
    """Its last line: iterations, a percentile of latency, ..., messages a second."""
    port = free_port()
    iterations = setup.seconds * (2_000_000 if size == SMALL else 50_000)
    command = ["env", "UCX_TLS=sm,self", "ucx_perftest", "-p", port]
    with server(setup, port, command) as pid:
        run = client(setup, pid, [*command, setup.address, "-t", test, "-s", size,
                                  "-n", iterations, "-f", "-v", *options])
    return [float(field) for field in find(r"(?m)^\d+,[\d.,]+$", run.text)[0].split(",")], run


def ucx_latency(setup: Setup) -> Sample:
    fields, run = ucx(setup, "stream_lat", SMALL)
    p99 = ucx(setup, "stream_lat", SMALL, "-R", 99)[0][1]
    return sample(fields[1], p99, fields[-1] / 2, fields[0], run)


def ucx_stream(setup: Setup, size: int) -> Sample:
    fields, run = ucx(setup, "stream_bw", size)
    return sample(stream_value(fields[-1], size), None, fields[-1], fields[0], run)
