#!/usr/bin/python3
"""Runs real programs with the library, and measures the lanes' share by the kernel's counters.

Role "both" runs both ends in namespaces of its own. "server" and "client" run on two hosts, which
share --prepared (made by role "prepare") and --meeting. The client counts with nftables.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import IS_ROOT, Failure, Host, wait_until
from large import LARGE
from scenarios import SCENARIOS as USUAL, prepare

SCENARIOS = USUAL | LARGE
LEAST_SHARE = 0.8
HEADERS = 52  # IPv4, TCP and its timestamps

# Counts TCP's bytes afresh: before and after the first RoCE packet that is too large for the CM.
COUNTERS = """
table inet programs
delete table inet programs
table inet programs {
    counter early {}
    counter late {}
    set begun { type nf_proto; flags dynamic; }
    chain count {
        udp dport 4791 meta length > 500 add @begun { meta nfproto }
        meta l4proto tcp meta nfproto @begun counter name late return
        meta l4proto tcp counter name early
    }
    chain in { type filter hook input priority 0; jump count; }
    chain out { type filter hook output priority 0; jump count; }
}
"""


def loopback_tcp_bytes():
    lines = (Path("/proc/net/snmp").read_text() + Path("/proc/net/netstat").read_text()).split("\n")
    counters = {}
    for names, values in zip(lines[::2], lines[1::2]):
        group = names.split()[0]
        counters.update({group + n: v for n, v in zip(names.split(), values.split())})
    return int(counters["IpExt:InOctets"]) - HEADERS * int(counters["Tcp:InSegs"])


def filtered_bytes(name):
    listing = subprocess.check_output(f"nft -j list counter inet programs {name}".split())
    counter = json.loads(listing)["nftables"][-1]["counter"]
    return counter["bytes"] - HEADERS * counter["packets"]


def measure_alone(scenario, host):
    before = loopback_tcp_bytes()
    total = scenario.work(host) * scenario.hops
    return total, 0, loopback_tcp_bytes() - before


def measure_client(scenario, host):
    subprocess.run("nft -f -".split(), input=COUNTERS, text=True, check=True)
    return scenario.work(host), filtered_bytes("early"), filtered_bytes("late")


def judge(name, host, options):
    scenario = SCENARIOS[name]
    measure = measure_alone if options.role == "both" else measure_client
    total, early, late = measure(scenario, host)
    # An emulated host takes seconds to open its device, and TCP carries on meanwhile. How much it
    # carries depends on the machine's load, so those bytes are excused, up to half of all.
    excused = min(early, total / 2)
    share = 1 - (early + late - excused) / max(total - excused, 1)
    verdict = f"{max(share, 0):.1%} of {(total - excused) / 1e6:.0f} MB by a lane"
    if excused:
        verdict += f", after {excused / 1e6:.0f} MB by TCP"
    if options.library and scenario.must_accelerate and share <= LEAST_SHARE:
        raise Failure(f"only {verdict}")
    # Without the library, this checks the measure itself.
    if not options.library and share > 0.01:
        raise Failure(f"the kernel's counters miss {share:.1%} of the bytes")
    return verdict


def play(name, host, options):
    def signal(step):
        (options.meeting / f"{name}.{step}").touch()

    def wait_for(step):
        wait_until((options.meeting / f"{name}.{step}").exists, f"the other host's '{step}'")

    if options.role == "both":
        SCENARIOS[name].serve(host)
        return judge(name, host, options)
    if options.role == "server":
        try:
            SCENARIOS[name].serve(host)
        finally:
            signal("ready")
        wait_for("done")
        return "served"
    try:
        wait_for("ready")
        return judge(name, host, options)
    finally:
        signal("done")


def play_all(options):
    host = Host(options.library, options.address, options.prepared, options.mib, options.seconds,
                options.requests)
    failures = 0
    for name in options.names or (SCENARIOS if options.large else USUAL):
        host.log.write_text("")
        started = time.monotonic()
        try:
            with host.cleanup:
                verdict = play(name, host, options)
            print(f"ok    {name}: {verdict} ({time.monotonic() - started:.1f} s)", flush=True)
            if options.verbose:
                print(host.log.read_text(errors="replace")[-3000:], flush=True)
        except (Failure, subprocess.TimeoutExpired) as failure:
            failures += 1
            log = host.log.read_text(errors="replace")[-3000:]
            print(f"FAIL  {name}: {failure}\n{log}", flush=True)
    shutil.rmtree(host.dir)
    return 1 if failures else 0


def enter_namespaces():
    """Starts again with a network, a /run and a process tree that end with this test."""
    unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    if not IS_ROOT:
        unshare += ["--map-current-user", "--keep-caps"]
    if subprocess.run(unshare + ["true"]).returncode != 0:
        print("skip: it needs the right to make namespaces")
        sys.exit(77)
    script = 'ip link set lo up && mount -t tmpfs -o mode=755 run /run && "$@"'
    os.execvp("unshare", unshare + ["sh", "-c", script, "sh", sys.executable, "-B", *sys.argv,
                                    "--inside"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(SCENARIOS))
    parser.add_argument("--library", help="leave it out to run on the kernel")
    parser.add_argument("--large", action="store_true",
                        help="also the programs of large.py, which says how to install them")
    parser.add_argument("--role", choices=["both", "prepare", "server", "client"], default="both")
    parser.add_argument("--address", default="127.0.0.1", help="the server's")
    parser.add_argument("--mib", type=int, default=256, help="the size of a transfer")
    parser.add_argument("--seconds", type=int, default=2, help="the length of a timed run")
    parser.add_argument("--requests", type=int, default=16384, help="how many a database gets")
    parser.add_argument("--prepared", type=Path)
    parser.add_argument("--meeting", type=Path)
    parser.add_argument("--verbose", action="store_true", help="show what the programs log")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCENARIOS):
        parser.error(f"no such scenario: {' '.join(unknown)}")
    os.environ["PATH"] += ":/usr/sbin"
    os.umask(0o022)

    if options.role == "prepare":
        return prepare(options.prepared)
    if options.role != "both":
        return play_all(options)
    if not options.inside:
        enter_namespaces()
    with tempfile.TemporaryDirectory(prefix="rspreload-") as prepared:
        options.prepared = Path(prepared)
        prepare(options.prepared)
        return play_all(options)


if __name__ == "__main__":
    sys.exit(main())
