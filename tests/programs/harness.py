"""What a scenario works with: a directory of test data, and preloaded commands."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PATIENCE = 240
MIB = 1 << 20
IS_ROOT = os.geteuid() == 0


class Failure(Exception):
    pass


def expect(condition, what):
    if not condition:
        raise Failure(f"expected {what}")


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        expect(time.monotonic() < deadline, what)
        time.sleep(0.05)


def is_listening(port):
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = (row.split() for table in tables for row in table.read_text().splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def unprivileged(command):
    prefix = "setpriv --reuid=65534 --regid=65534 --clear-groups " if IS_ROOT else ""
    return prefix + command


class Host:
    """One machine's part in the scenarios. `address` is the server's.

    `prepared` holds what is slow to make, and the same on both hosts. `mib` is the size of
    `payload`, which is the same on both hosts too. `seconds` and `requests` scale the other work.
    """

    def __init__(self, library, address, prepared, mib, seconds, requests):
        self.address = address
        self.prepared = prepared
        self.seconds = seconds
        self.requests = requests
        self.dir = Path(tempfile.mkdtemp(prefix="rspreload-"))
        self.dir.chmod(0o755)
        self.env = dict(os.environ, HOME=str(self.dir), LC_ALL="C")
        if library:
            # A copy, because servers that drop their privileges may not reach the build tree.
            self.env["LD_PRELOAD"] = shutil.copy(library, self.dir)
        self.payload = self.dir / "payload"
        self.size = mib * MIB
        block = random.Random(1).randbytes(MIB + 7)
        with self.payload.open("wb") as file:
            for _ in range(mib):
                file.write(block)
            file.truncate(self.size)
        self.cleanup = contextlib.ExitStack()
        self.log = self.dir / "log"

    def write(self, name, text):
        path = self.dir / name
        path.write_text(text)
        return path

    def own_directory(self, name):
        """An empty directory for a server that runs as nobody."""
        path = self.dir / name
        path.mkdir(mode=0o700)
        if IS_ROOT:
            os.chown(path, 65534, 65534)
        self.cleanup.callback(shutil.rmtree, path, ignore_errors=True)
        return path

    def start(self, command, **streams):
        """Runs a shell command until the scenario ends."""
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                ["bash", "-o", "pipefail", "-c", command], env=self.env, cwd=self.dir,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **streams})
        self.cleanup.callback(process.wait)
        self.cleanup.callback(self.kill_group, process.pid)
        return process

    def serve(self, command, port):
        server = self.start(command)
        wait_until(lambda: is_listening(port) or server.poll(), f"a listener on port {port}")
        expect(not server.returncode, f"{command} to start")

    def run(self, command):
        """Runs a shell command, which must succeed, and returns its output."""
        process = self.start(command, stdout=subprocess.PIPE)
        output = process.communicate(timeout=PATIENCE)[0].decode(errors="replace")
        expect(process.returncode == 0, f"{command} to succeed; it printed:\n{output[-2000:]}")
        return output

    @staticmethod
    def kill_group(leader):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
