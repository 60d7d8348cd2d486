#!/usr/bin/python3
"""Runs rstream on this library's core and on rdma-core's, interleaved, and compares them.

With no --address it boots the lab and runs both ends there. For real cards, give the server's
address and the command that reaches its host, which must have the build at the same path.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).resolve().parent.parent
COUNTS = ("work requests", "doorbells", "signalled completions", "system calls")
Figures = dict[str, float]
PING_PONG_RUNS = 5  # in each round, because one takes from half to twice as long as the next

# The kernel patches its own code for the first counter and the last, which can crash a guest whose
# other CPU is running. So the first is opened on one CPU, and never closed.
HOLD_A_COUNTER = """
mount -t tracefs none /sys/kernel/tracing
echo 0 >/sys/devices/system/cpu/cpu1/online
read -r < <(LD_PRELOAD={} bash -c 'echo; kill -STOP $$')
echo 1 >/sys/devices/system/cpu/cpu1/online
"""


@dataclass(frozen=True)
class Work:
    name: str
    size: int
    burst: int  # messages one way before the other end answers with as many
    turns: int
    unit: str
    polls: bool = False  # as rstream does by default
    hogs: int = 0  # busy loops beside the client

    def figure(self, microseconds: float) -> float:
        """The headline figure, from the time that one message takes."""
        rates = {"k/s": 1000 / microseconds, "MB/s": self.size / microseconds}
        return rates.get(self.unit, microseconds)


WORKS = (
    Work("64 B ping-pong", 64, 1, 1000, "us"),
    Work("64 B ping-pong, polling", 64, 1, 1000, "us", polls=True),
    Work("64 B ping-pong, beside two CPU hogs", 64, 1, 300, "us", hogs=2),
    Work("64 B streaming", 64, 100_000, 1, "k/s"),
    Work("1 MiB transfers", 1 << 20, 100, 1, "MB/s"),
)


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def run_pair(options: argparse.Namespace, core: str, work: Work, turns: int,
             counted: bool = False) -> Figures:
    """One run. Gives the microseconds for each message, or the client's totals."""
    options.port += 1
    rstream = ["rstream", "-p", str(options.port), "-S", str(work.size), "-C", str(work.burst),
               "-I", str(turns), *([] if options.spin or work.polls else ["-T", "b"])]
    build = {"ours": options.build, "baseline": options.baseline}.get(core)
    library = f"{build}/preload/librspreload.so" if build else ""
    server_command = ["env", "RS_REQUIRE=1", f"LD_PRELOAD={library}", "timeout", "300", *rstream]
    if options.peer:
        server_command = [*shlex.split(options.peer), shlex.join(server_command)]
    with subprocess.Popen(server_command, stdout=subprocess.DEVNULL) as server, \
            tempfile.NamedTemporaryFile("r") as totals:
        environment = dict(os.environ, RS_REQUIRE="1", LD_PRELOAD=library)
        if counted:
            environment.update(RS_LOG="debug", RDMA_COUNTERS_FILE=totals.name,
                               LD_PRELOAD=f"{library} {options.build}/bench/rdma-counters.so")
        for _ in range(50):  # until the server listens
            time.sleep(0.3)
            with busy_loops(work.hogs):
                client = subprocess.run([*rstream, "-s", options.address], env=environment,
                                        capture_output=True, text=True, timeout=300)
            # A refused connect that does not block is reported as a failed rpoll.
            if not re.search("refused|^rpoll", client.stderr, re.MULTILINE):
                break
        if client.returncode != 0:
            server.terminate()
            sys.exit(f"rstream failed on {core}: {client.stderr}")
        if not counted:
            return {"microseconds": float(client.stdout.split()[-1])}
        figures: Figures = json.load(totals)
    if build:  # it opens the device out of the counting preload's sight, and counts itself
        for count, word in zip(COUNTS, ("work_requests", "doorbells", "signalled")):
            figures[count] = int(re.findall(rf"{word}=(\d+)", client.stderr)[-1])
    return figures


def time_work(options: argparse.Namespace, work: Work) -> dict[str, Any]:
    cores = ["rdma-core", "ours", *(["baseline"] if options.baseline else [])]
    figures: dict[str, list[float]] = {core: [] for core in cores}
    rounds = options.rounds * (PING_PONG_RUNS if work.burst == 1 else 1)
    for number in range(rounds):
        print(f"{work.name}: round {number + 1} of {rounds}", file=sys.stderr, flush=True)
        for core in cores[::-1] if number % 2 else cores:
            run = run_pair(options, core, work, work.turns * options.scale)
            figures[core].append(work.figure(run["microseconds"]))
    values = {core: statistics.median(figures[core]) for core in cores}
    speed = values["ours"] / values["rdma-core"]
    return {"name": work.name, "unit": work.unit, "values": values,
            "speedup": 1 / speed if work.unit == "us" else speed}


def count_work(options: argparse.Namespace, core: str, work: Work) -> Figures:
    """For each message. An empty run's counts are the cost of starting, connecting and closing."""
    turns = work.turns * options.scale
    idle = run_pair(options, core, Work("", work.size, 1, 1, ""), 1, counted=True)
    runs = [run_pair(options, core, work, turns, counted=True) for _ in range(3)]
    return {count: max(statistics.median(run[count] for run in runs) - idle[count], 0)
            / (work.burst * turns - 1) for count in COUNTS if count in idle}


def measure(options: argparse.Namespace) -> list[dict[str, Any]]:
    """All the times come first, since a counter slows every system call of the host."""
    works = [work for work in WORKS if options.only in work.name]
    results = [time_work(options, work) for work in works]
    if options.in_lab:
        counters = shlex.quote(f"{options.build}/bench/rdma-counters.so")
        subprocess.run(["bash", "-c", HOLD_A_COUNTER.format(counters)], check=True)
    for work, result in zip(works, results):
        result["per_message"] = {core: count_work(options, core, work) for core in result["values"]}
    return results


def show(results: list[dict[str, Any]]) -> None:
    print("| Work | Core | Result | Speed-up | " + " | ".join(COUNTS) + " |")
    print("|---" * (4 + len(COUNTS)) + "|")
    for result in results:
        for core in result["values"]:
            counts = result["per_message"][core]
            cells = [result["name"], core, f"{result['values'][core]:.1f} {result['unit']}",
                     f"{result['speedup']:.2f}" if core == "ours" else "",
                     *(f"{counts[count]:.3g}" if count in counts else "-" for count in COUNTS)]
            print("| " + " | ".join(cells) + " |")


def run_in_lab(options: argparse.Namespace) -> list[dict[str, Any]]:
    command = shlex.join(["/usr/bin/python3", str(Path(__file__).resolve()), *sys.argv[1:],
                          "--build", str(options.build), "--address", "10.77.0.1", "--quiet",
                          "--in-lab"])
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(
            [SOURCE / "scripts/rdma-lab", "--fabric", options.fabric, "--cpus", "2",
             "--timeout", str(600 + 180 * options.rounds * options.scale),
             f"{command} --json $LAB_OUT/rdma.json"],
            env=dict(os.environ, RDMA_LAB_OUT=out), check=True)
        results: list[dict[str, Any]] = json.loads(Path(out, "rdma.json").read_text())["results"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda path: Path(path).resolve(), default=SOURCE / "build")
    parser.add_argument("--baseline", type=lambda path: Path(path).resolve(),
                        help="the build directory of another version, to measure as well")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="the works whose names contain this")
    parser.add_argument("--spin", action="store_true", help="non-blocking calls in a busy loop")
    parser.add_argument("--quiet", action="store_true", help="print no table")
    parser.add_argument("--in-lab", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--fabric", choices=("rxe", "siw"), default="rxe", help="the lab's")
    parser.add_argument("--address", help="the server's address on a real device")
    parser.add_argument("--peer", help="runs a command on the server's host, as in 'ssh b'")
    parser.add_argument("--scale", type=int, default=1, help="lengthens runs: 100 suits cards")
    parser.add_argument("--port", type=int, default=17400, help="the first; each run takes one")
    options = parser.parse_args()
    results = measure(options) if options.address else run_in_lab(options)
    if options.json:
        report = {"emulated": not options.address, "results": results}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if not options.quiet:
        show(results)


if __name__ == "__main__":
    main()
