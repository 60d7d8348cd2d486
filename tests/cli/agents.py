"""Steers agent.py, and looks at it with the tools."""

import json
import os
import signal
import subprocess
import sys
import time

from common import HERE, RUN, STAT, ToolTest


class Agents(ToolTest):
    def agent(self, *flags, before=(), launcher=(RUN,), script=HERE / "agent.py", **options):
        return self.start(*before, *launcher, *flags, sys.executable, "-B", script, "0", **options)

    def ask(self, agent, call):
        print(call, file=agent.stdin, flush=True)
        answer = agent.stdout.readline()
        self.assertTrue(answer, f"it ended in {call}")
        return json.loads(answer)

    def pair(self, style="block", server_flags=(), client_flags=(), **options):
        server = self.agent(*server_flags, **options)
        client = self.agent(*client_flags, **options)
        server.port = self.ask(server, f"serve({style!r})")
        self.ask(client, f"connect({server.port})")
        return server, client

    def report(self, *agents):
        pids = ",".join(str(agent.pid) for agent in agents)
        return json.loads(self.call(STAT, "--json", "--pid", pids).stdout)

    def connections(self, *agents):
        return [row for row in self.report(*agents)["sockets"] if row["peer"]]

    def totals(self, agent):
        return self.report(agent)["processes"][0]["totals"]

    def eventually(self, observe, wanted):
        deadline = time.monotonic() + 60
        while (seen := observe()) != wanted and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertEqual(seen, wanted)

    def switch(self, way, agent, status=0):
        """On a loaded machine, lanes may take longer to return than the tool waits."""
        command = [str(word) for word in (STAT, f"--{way}", "--pid", agent.pid)]
        for _ in range(10):
            done = subprocess.run(command, capture_output=True, text=True, timeout=120)
            if status != 0 or "has yet to" not in done.stdout + done.stderr:
                break
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def freeze(self, agent):
        agent.send_signal(signal.SIGSTOP)
        os.waitpid(agent.pid, os.WUNTRACED)

    def assert_by_tcp(self, client, rounds=600):
        """By the kernel's count. It is enough traffic for a promotion."""
        before = self.ask(client, "info()")
        self.ask(client, f"exchange({rounds})")
        after = self.ask(client, "info()")
        self.assertEqual(after["tcp_received"] - before["tcp_received"], rounds * 1000)
        self.assertEqual((after["send_path"], after["receive_path"]), ("kernel", "kernel"))

    def assert_by_lane(self, client):
        def bytes_by_tcp():
            before, _, after = self.ask(client, "promote(), exchange(20), info()")
            return after["tcp_received"] - before["tcp_received"]
        self.eventually(bytes_by_tcp, 0)  # a loaded machine may pause it

    def summary(self, agent):
        return agent.communicate()[1]
