"""Scale and overhead: figures of the library alone, each with a bound to stay within."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .harness import Setup, own_program

Figures = dict[str, float]


@dataclass(frozen=True)
class Bound:
    key: str
    title: str
    unit: str
    limit: float
    at_least: bool = False

    def holds(self, value: float) -> bool:
        return value >= self.limit if self.at_least else value <= self.limit


@dataclass(frozen=True)
class Probe:
    name: str
    run: Callable[[Setup], Figures]
    bounds: list[Bound]


def preloaded(setup: Setup, name: str, first: object) -> Figures:
    cpus = [] if first == "call" else [setup.server_cpu, setup.client_cpu]
    return own_program(replace(setup, preload=True), name, first, setup.seconds, *cpus)


def scale(setup: Setup) -> Figures:
    few, some, many = (preloaded(setup, "scale", count) for count in (10, 1000, 10_000))
    return {
        "rate_ratio": many["rate"] / few["rate"],
        "idle_kib": many["memory_kib"] / 10_000,
        "memory_growth": many["memory_kib"] / some["memory_kib"],
        "time_growth": many["setup_s"] / some["setup_s"],
        "idle_cpu_percent": many["idle_cpu_percent"],
        "setup_s": many["setup_s"],
        "rate": many["rate"],
    }


def idle(setup: Setup) -> Figures:
    figures = preloaded(setup, "scale", 100)
    return {"idle_cpu_percent": figures["idle_cpu_percent"]}


def load(setup: Setup) -> Figures:
    library = setup.build / "preload/librspreload.so"
    return own_program(setup, "overhead", "load", setup.seconds, library)


# Linear growth is 10 times; the bound leaves the quarter by which identical runs differ.
PROBES = [
    Probe("scale", scale, [
        Bound("rate_ratio", "Rate on 10 of 10,000 promoted connections, against 10 of 10", "×",
              0.8, at_least=True),
        Bound("idle_kib", "Memory of an idle promoted connection, in each process", "KiB", 16),
        Bound("memory_growth", "Memory for 10,000 connections, against 1,000", "×", 12.5),
        Bound("time_growth", "Time to open and promote 10,000, against 1,000", "×", 12.5),
        Bound("idle_cpu_percent", "CPU of an idle server with 10,000 of them", "%", 1),
    ]),
    Probe("idle", idle, [Bound("idle_cpu_percent", "CPU of an idle server with 100", "%", 1)]),
    Probe("threads", lambda setup: preloaded(setup, "overhead", "threads"), [
        Bound("thread_ratio", "Rate beside another busy thread, against beside a process", "×",
              0.9, at_least=True),
    ]),
    Probe("call", lambda setup: preloaded(setup, "overhead", "call"), [
        Bound("call_ns", "Added to a read of a descriptor that is not ours", "ns", 5),
    ]),
    Probe("load", load, [Bound("load_ms", "Added to starting a process", "ms", 0.5)]),
]


@dataclass
class Probed:
    probe: Probe
    samples: list[Figures]
