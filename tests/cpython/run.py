#!/usr/bin/python3
"""CPython's own network tests must give the same results with the library as without it.

Each run has a network namespace with only loopback, and the library promotes at the first call.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

QUICK = ["test_socket", "test_ssl", "test_selectors", "test_socketserver"] + [
    f"test_asyncio.test_{name}" for name in
    ("buffered_proto", "events", "sendfile", "server", "sock_lowlevel", "sslproto", "streams")]
FULL = QUICK[:4] + ["test_asyncio"]
# These open other families' sockets, some of which reach beyond a network namespace. Recent kernels
# have no UDP-Lite, and its errors can crash the test runner.
OTHER_FAMILIES = ["*VSOCK*", "*CAN*", "*ISOTP*", "*J1939*", "*RDS*", "*TIPC*", "*Bluetooth*",
                  "*QIPCRTR*", "*KernelCrypto*", "*UDPLITE*"]
UNSHARE = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])


def run(module, library, only=()):
    """Returns each test's outcome, and the number of sockets that the library put on a lane."""
    with tempfile.TemporaryDirectory(prefix="rspreload-") as directory:
        report, log = Path(directory, "report.xml"), Path(directory, "log")
        log.touch()
        settings = [f"LD_PRELOAD={library}", "RS_PROMOTE_AFTER=0", "RS_LOG=info",
                    f"RS_LOG_FILE={log}"] if library else []
        command = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec env "$@"', "sh", *settings,
                   sys.executable, "-m", "test", "-v", "--timeout=400", f"--junit-xml={report}",
                   # It asks for "network", but uses loopback. The others would dial the Internet.
                   "--use=network" if module == "test_socketserver" else "--use=none",
                   *(f"--ignore={name}" for name in OTHER_FAMILIES),
                   *(f"--match={name}" for name in only), module]
        output = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, errors="replace",
                                stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
        if not report.exists():
            sys.exit(f"{module} did not finish:\n{output[-5000:]}")
        outcomes = {}
        for case in ElementTree.parse(report).iter("testcase"):
            marks = [mark for mark in case if mark.tag in ("skipped", "failure", "error")]
            outcomes[case.get("name")] = (marks[0].tag, marks[0].text) if marks else ("passed", "")
        return outcomes, log.read_text(errors="replace").count(" shm")


def differing(plain, ours):
    absent = ("absent", "")
    return sorted(name for name in plain.keys() | ours.keys()
                  if plain.get(name, absent)[0] != ours.get(name, absent)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=os.path.abspath)
    parser.add_argument("modules", nargs="*")
    parser.add_argument("--full", action="store_true", help="all of test_asyncio")
    options = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin"
    if subprocess.run([*UNSHARE, sys.executable, "-c", "import test.test_selectors"]).returncode:
        print("skip: it needs libpython3.11-testsuite, and the right to make a network namespace")
        return 77

    modules = options.modules or (FULL if options.full else QUICK)
    failures = promoted = 0
    with ThreadPoolExecutor(4) as pool:  # the tests mostly sleep
        runs = [(module, pool.submit(run, module, None), pool.submit(run, module, options.library))
                for module in modules]
        for module, first, second in runs:
            (plain, _), (ours, lanes) = first.result(), second.result()
            promoted += lanes
            if names := differing(plain, ours):
                # Some of these tests race with their own sleeps, so a difference must repeat.
                print(f"again {' '.join(names)}")
                plain.update(run(module, None, names)[0])
                ours.update(run(module, options.library, names)[0])
            for name in differing(plain, ours):
                failures += 1
                print(f"FAIL  {name}: {plain.get(name)} on the kernel, but {ours.get(name)}")
            passed = sum(outcome == "passed" for outcome, _ in ours.values())
            print(f"{module}: {len(ours)} tests, {passed} passed, {lanes} moves to a lane",
                  flush=True)
            failures += passed == 0
    if not promoted:
        print("FAIL  no socket was promoted")
    return 1 if failures or not promoted else 0


if __name__ == "__main__":
    sys.exit(main())
