"""The same work on the kernel, with the library, and on other fast paths."""

import statistics
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace

from . import programs
from .harness import Setup
from .programs import BULK, SMALL, Sample

KERNEL = "kernel TCP"
OURS = "rspreload"
BASELINE = "baseline"
RING = "bare ring"

Run = Callable[[Setup], Sample]


@dataclass(frozen=True)
class Comparison:
    name: str
    title: str
    unit: str
    target: float  # times better than the kernel, on one host
    run: Run
    others: dict[str, Run] = field(default_factory=dict)
    on_lane: bool = True
    one_host_only: bool = False
    round_factor: int = 1  # more where the distance to the target is within the noise

    def variants(self, setup: Setup, with_others: bool) -> dict[str, Callable[[], Sample]]:
        def bind(run: Run, preload: bool) -> Callable[[], Sample]:
            return lambda: run(replace(setup, preload=preload))

        others = self.others if with_others and not setup.peer else {}
        baseline = {BASELINE: lambda: self.run(replace(setup, library=setup.baseline,
                                                       preload=True))}
        return {KERNEL: bind(self.run, False), OURS: bind(self.run, True),
                **(baseline if setup.baseline else {}),
                **{name: bind(run, False) for name, run in others.items()}}


def on_one_core(setup: Setup) -> Setup:
    return replace(setup, client_cpu=setup.server_cpu)


QUIET = [
    Comparison("latency", "sockperf ping-pong, 64 B, median one way", "µs", 40,
               programs.sockperf_latency,
               {"AF_UNIX": lambda setup: programs.unix_pair(setup, "ping-pong", SMALL),
                "UCX": programs.ucx_latency, RING: programs.spinning_ring}),
    Comparison("rate", "sockperf throughput, 64 B", "M/s", 15, programs.sockperf_rate,
               {"AF_UNIX": lambda setup: programs.unix_pair(setup, "stream", SMALL),
                "UCX": lambda setup: programs.ucx_stream(setup, SMALL)},
               round_factor=2),
    Comparison("bulk", "iperf3, one stream", "Gbit/s", 3, programs.iperf3,
               {"AF_UNIX": lambda setup: programs.unix_pair(setup, "stream", BULK),
                "UCX": lambda setup: programs.ucx_stream(setup, BULK)}),
    Comparison("redis1", "redis-benchmark GET, 1 client", "k/s", 5,
               lambda setup: programs.redis(setup, 1),
               {"AF_UNIX": lambda setup: programs.redis(setup, 1, unix=True)}),
    Comparison("redis50", "redis-benchmark GET, 50 clients", "k/s", 3.5,
               lambda setup: programs.redis(setup, 50),
               {"AF_UNIX": lambda setup: programs.redis(setup, 50, unix=True)}),
    Comparison("nginx", "nginx under wrk, keep-alive, small file", "k/s", 2, programs.nginx),
    Comparison("one-core", "sockperf ping-pong, both ends on one core", "µs", 1,
               lambda setup: programs.sockperf_latency(on_one_core(setup)),
               {"AF_UNIX": lambda setup: programs.unix_pair(on_one_core(setup), "ping-pong",
                                                            SMALL)},
               one_host_only=True, round_factor=2),
    Comparison("connect", "redis-benchmark GET, a new connection each", "k/s", 0.95,
               lambda setup: programs.redis(setup, 1, keep_alive=False), on_lane=False,
               round_factor=30),
]


@dataclass
class Compared:
    comparison: Comparison
    samples: dict[str, list[Sample]]

    def median(self, variant: str) -> Sample:
        value, *rest = (None if None in column else statistics.median(column)
                        for column in zip(*map(astuple, self.samples[variant])))
        assert value is not None
        return Sample(value, *rest)

    def speedup(self, variant: str) -> float:
        ratio = self.median(variant).value / self.median(KERNEL).value
        return 1 / ratio if self.comparison.unit == "µs" else ratio

    def fell_back(self) -> bool:
        """Whether the kernel still carried much of what a lane should have."""
        ours, kernel = (self.median(variant).tcp_segments_per_message or 0
                        for variant in (OURS, KERNEL))
        return self.comparison.on_lane and ours > kernel / 2
