"""Steers agent.py, and looks at it with the tools."""

import json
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

    def switch(self, way, agent, **options):
        return self.call(STAT, f"--{way}", "--pid", agent.pid, **options)

    def assert_by_tcp(self, client, rounds=600):
        """By the kernel's count. It is enough traffic for a promotion."""
        before = self.ask(client, "info()")
        self.ask(client, f"exchange({rounds})")
        after = self.ask(client, "info()")
        self.assertEqual(after["tcp_received"] - before["tcp_received"], rounds * 1000)
        self.assertEqual((after["send_path"], after["receive_path"]), ("kernel", "kernel"))

    def assert_by_lane(self, client):
        before = self.ask(client, "promote()")
        self.ask(client, "exchange(100)")
        after = self.ask(client, "info()")
        # A loaded machine may pause it.
        self.assertLess(after["tcp_received"] - before["tcp_received"], 50_000)

    def summary(self, agent):
        return agent.communicate()[1]
