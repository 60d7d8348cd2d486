"""The off switch, rules by port and the totals, between two processes on one RDMA device."""

import os
import socket
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))
from agents import Agents  # noqa: E402

HOST = os.environ["LAB_A"]
RULE = "* * * * via=rdma promote_after=20\n"
DATAGRAMS = f"{HOST!r}, {socket.SOCK_DGRAM:d}"


class Control(Agents):
    def test_streams_and_datagrams(self):
        self.write("preload_config", "* * * * port=7101 via=none\n" + RULE)
        server = self.agent()
        self.write("preload_config", RULE)
        client = self.agent()
        self.ask(server, f"serve('block', {HOST!r}, 7100), serve_datagrams({HOST!r}, 7100)")
        self.ask(client, f"connect(7100, {DATAGRAMS}), connect(7100, {HOST!r})")
        for end in (server, client):
            self.ask(client, "promote('ud', 0), exchange(60, index=0)")
            self.ask(client, "pump(20_000, 4, 0.02), promote('rc')")
            self.assertEqual(self.switch("off", end).stdout.split(";")[0].split()[-1], "off")
            self.ask(client, "until(send_path='kernel', receive_path='kernel'), stop()")
            self.assert_by_tcp(client, 60)
            before = self.ask(client, "until(0, send_path='kernel', receive_path='kernel')")
            after = self.ask(client, "exchange(60, index=0), info(0)")[1]
            for count in ("lane_sent", "lane_received"):
                self.assertEqual(after[count], before[count])
            totals = self.totals(end)
            self.assertIn("switched_off", totals["returns"])
            self.assertLessEqual({"rc", "ud"}, set(totals["bytes"]))
            self.switch("on", end)
        self.ask(client, "promote('ud', 0), promote('rc')")

        # The server's one socket has a lease for one peer, and none for a peer at that port.
        self.ask(client, f"connect(7100, {DATAGRAMS}, ({HOST!r}, 7101))")
        state = self.ask(client, "[(exchange(10), exchange(10, index=0), time.sleep(0.1)) "
                                 "for _ in range(30)] and info()")
        self.assertEqual((state["lane_sent"], state["lane_received"]), (0, 0))

    def test_native_sockets_stay(self):
        both = self.agent("--handshake=native")
        self.ask(both, f"connect(serve('block', {HOST!r}), {HOST!r}), promote('rc'), exchange()")
        self.assertIn("off, but for 2 native sockets on RDMA", self.switch("off", both).stdout)
        self.assertEqual(self.ask(both, "exchange(), info()")[1]["send_path"], "rc")


if __name__ == "__main__":
    unittest.main()
