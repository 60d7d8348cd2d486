"""Measures the library against the kernel. docs/performance.md gives the method."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from . import report
from .bridge import BRIDGE
from .busy import BUSY
from .chart import chart
from .comparisons import QUIET, Compared
from .harness import SOURCE, BenchError, Setup, default_cpus
from .limits import PROBES, Probed

T = TypeVar("T")
COMPARISONS = QUIET + BUSY + BRIDGE
GROUPS = {"quiet": QUIET, "busy": BUSY, "bridge": BRIDGE}
NAMES = [entry.name for entry in COMPARISONS] + [entry.name for entry in PROBES]


def names(text: str) -> list[str]:
    chosen = []
    for name in text.split(","):
        if name not in [*GROUPS, *NAMES]:
            raise argparse.ArgumentTypeError(f"no benchmark '{name}'; there are {', '.join(NAMES)}")
        chosen += [entry.name for entry in GROUPS[name]] if name in GROUPS else [name]
    return chosen


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def cpu_pair(text: str) -> tuple[int, int]:
    server, client = map(int, text.split(","))
    return server, client


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--only", type=names, action="extend", metavar="NAME,...",
        help=f"{', '.join(NAMES)}; or the groups quiet, busy and bridge")
    add("--quick", action="store_true", help="one round of 1 s, with only the kernel beside ours")
    add("--rounds", type=positive, help="interleaved runs of each (5); noisy lines get a multiple")
    add("--seconds", type=positive, help="length of a run (2)")
    add("--cpus", type=cpu_pair, default=default_cpus(), metavar="SERVER,CLIENT")
    add("--out", type=Path, metavar="DIR", help="for results.{md,json,svg} (build/bench-results)")
    add("--baseline", type=Path, metavar="DIR",
        help="the build directory of another version, to measure in the same run")
    add("--rdma", action="store_true",
        help="instead, rstream on our core against rdma-core's: in the lab, or with --peer")
    add("--peer", metavar="COMMAND",
        help="runs servers on a second host that has this tree at the same path: 'ssh b'")
    add("--address", help="the second host's IPv4 address, on its RDMA device")
    add("--brief", action="store_true", help="print only kernel and library, side by side")
    arguments = parser.parse_args()
    if bool(arguments.peer) != bool(arguments.address):
        parser.error("--peer and --address go together")
    if arguments.rdma and arguments.only:
        parser.error("--only does not go with --rdma")
    return arguments


def interleave(name: str, variants: dict[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Every other round runs backwards, so that a drift favours no variant."""
    samples: dict[str, list[T]] = {variant: [] for variant in variants}
    for index in range(rounds):
        for variant in list(variants)[::-1 if index % 2 else 1]:
            print(f"{name}: round {index + 1} of {rounds}: {variant}", file=sys.stderr, flush=True)
            samples[variant].append(variants[variant]())
    return samples


def measure(setup: Setup, wanted: list[str], rounds: int,
            with_others: bool) -> tuple[list[Compared], list[Probed], list[str]]:
    compared, probed, failed = [], [], []
    comparisons = {entry.name: entry for entry in COMPARISONS}
    probes = {entry.name: entry for entry in PROBES}
    for index, name in enumerate(wanted):
        label = f"[{index + 1}/{len(wanted)}] {name}"
        try:
            if name in comparisons:
                comparison = comparisons[name]
                samples = interleave(label, comparison.variants(setup, with_others),
                                     rounds * comparison.round_factor if rounds > 1 else 1)
                compared.append(Compared(comparison, samples))
            else:
                runs = interleave(label, {"rspreload": lambda: probes[name].run(setup)}, rounds)
                probed.append(Probed(probes[name], runs["rspreload"]))
        except (BenchError, OSError) as error:
            print(f"{label} failed: {error}", file=sys.stderr)
            failed.append(name)
    return compared, probed, failed


def run_rdma(arguments: argparse.Namespace, build: Path, out: Path) -> int:
    command = [sys.executable, SOURCE / "bench/rdma.py", "--build", build,
               "--json", out / "rdma.json"]
    if arguments.rounds or arguments.quick:
        command += ["--rounds", arguments.rounds or 1]
    if arguments.baseline:
        command += ["--baseline", arguments.baseline.resolve()]
    if arguments.peer:
        command += ["--peer", arguments.peer, "--address", arguments.address, "--scale", 100]
    return subprocess.call([str(word) for word in command])


def main() -> int:
    arguments = parse_arguments()
    build = Path(os.environ.get("BUILD_DIR", SOURCE / "build")).resolve()
    out = arguments.out or build / "bench-results"
    out.mkdir(parents=True, exist_ok=True)
    if arguments.rdma:
        return run_rdma(arguments, build, out)

    rounds = arguments.rounds or (1 if arguments.quick else 5)
    server_cpu, client_cpu = arguments.cpus
    setup = Setup(build, arguments.seconds or (1 if arguments.quick else 2), server_cpu, client_cpu,
                  baseline=arguments.baseline)
    wanted = NAMES
    if arguments.peer:
        setup = replace(setup, address=arguments.address, peer=shlex.split(arguments.peer))
        wanted = [entry.name for entry in COMPARISONS if not entry.one_host_only]
    compared, probed, failed = measure(setup, arguments.only or wanted, rounds,
                                       not arguments.quick and not arguments.brief)
    failed += [result.comparison.name for result in compared if result.fell_back()]

    if arguments.brief:
        print("\n" + report.side_by_side(compared))
    else:
        settings = " ".join(f"{key}={value}" for key, value in os.environ.items()
                            if key.startswith("RS_")) or "default settings"
        parts = [f"{report.machine()}; medians of at least {rounds} × {setup.seconds} s; "
                 f"{settings}."]
        if compared:
            parts.append(report.comparison_table(compared, with_targets=not setup.peer))
            (out / "results.svg").write_text(chart(compared), encoding="utf-8")
        if probed:
            parts.append(report.limit_table(probed))
        markdown = "\n\n".join(parts) + "\n"
        (out / "results.md").write_text(markdown, encoding="utf-8")
        (out / "results.json").write_text(json.dumps(report.as_json(compared, probed), indent=1))
        print("\n" + markdown)
        print(f"The table, JSON and chart are in {out}", file=sys.stderr)
    if failed:
        print(f"Failed, or stayed on the kernel: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
