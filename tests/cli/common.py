"""Runs the tools as a user would."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1]
BUILD = Path(os.environ.get("BUILD_DIR", SOURCE / "build")).resolve()
RUN = BUILD / "scripts/rsocket-run"
STAT = BUILD / "tools/rsocket-stat"
LIBRARY = BUILD / "preload/librspreload.so"
PAIR = [sys.executable, "-B", HERE / "pair.py"]


class ToolTest(unittest.TestCase):
    """Each test has a scratch directory, which is also its configuration directory."""

    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.directory.chmod(0o755)
        self.environment = {key: value for key, value in os.environ.items()
                            if not key.startswith(("RS_", "LD_PRELOAD"))}
        self.environment["RS_CONFIG_DIR"] = str(self.directory)

    def write(self, name, text, mode=0o644):
        path = self.directory / name
        path.write_text(text)
        path.chmod(mode)
        return path

    def call(self, *command, status=0, env={}, **options):
        done = subprocess.run([str(word) for word in command], env=self.environment | env,
                              stdin=subprocess.DEVNULL, capture_output=True, text=True,
                              timeout=120, **options)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def start(self, *command, **options):
        """Gives the process once it has printed a line, which is kept as `line`."""
        process = self.enterContext(subprocess.Popen(
            [str(word) for word in command], env=self.environment, stdin=subprocess.PIPE,
            stdout=subprocess.PIPE, text=True, **options))
        self.addCleanup(process.kill)
        process.line = process.stdout.readline()
        self.assertTrue(process.line, f"{command} ended early")
        return process

    def need_root(self):
        if os.geteuid() != 0:
            self.skipTest("it takes root to act as another user")
