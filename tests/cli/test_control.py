"""What an operator steers and relies on: rules by port, the off switch, reasons and totals."""

import os
import re
import shutil
import signal
import socket
import unittest
from subprocess import DEVNULL, PIPE

from agents import Agents
from common import BUILD, HERE, LIBRARY, RUN, SOURCE, STAT


def skip_without_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        raise unittest.SkipTest("there is no IPv6 here")


class Rules(Agents):
    def test_a_port_keeps_one_service_on_tcp_at_either_end(self):
        for ruled_end in (0, 1):
            self.write("preload_config", "")
            with socket.socket() as holder:
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind(("127.0.0.1", 0))
                port = holder.getsockname()[1]
                ends = [self.agent()]
                self.write("preload_config", f"* * * * port=1,{port}-{port} via=none\n* * * *\n")
                ends.insert(ruled_end, self.agent())
                server, client = ends
                self.ask(server, f"serve(port={port})")
            self.ask(client, f"connect({port})")
            self.assert_by_tcp(client)
            self.assertEqual(self.connections(ends[ruled_end])[0]["reason"], "excluded")
            self.ask(client, f"connect({self.ask(server, 'serve()')})")
            self.assert_by_lane(client)

    def test_an_ipv4_network_matches_a_mapped_peer_and_not_an_ipv6_one(self):
        skip_without_ipv6()
        client = self.agent()
        self.write("preload_config", "* * * * peer=127.9.0.0/16 via=none\n* * * * peer=0.0.0.0/0\n")
        server = self.agent()
        port = self.ask(server, "serve(host='::')")
        self.ask(client, f"connect({port}, source=('127.9.1.2', 0))")
        self.assert_by_tcp(client)
        self.ask(client, f"connect({port}, '::1')")
        self.assert_by_tcp(client)
        self.ask(client, f"connect({port}, source=('127.10.1.2', 0))")
        self.assert_by_lane(client)
        self.assertEqual([row["reason"] for row in self.connections(server)][:2],
                         ["excluded", "no_rule"])

    def test_a_rule_brings_its_options_before_the_first_byte(self):
        plain = self.agent(launcher=())
        strict, other = self.ask(plain, "serve(), serve()")
        self.write("preload_config", f"* * * * port={strict} require=yes\n* * * * via=none\n")
        client = self.agent(stderr=DEVNULL)
        self.assertEqual(self.ask(client, f"connect({other}), exchange()"), [None, None])
        self.assertEqual(self.ask(client, f"connect({strict}), send(1)"), "ConnectionRefusedError")

    def test_datagrams_go_by_each_peer(self):
        sinks = [self.enterContext(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2)]
        for sink in sinks:
            sink.bind(("127.0.0.1", 0))
        ports = [sink.getsockname()[1] for sink in sinks]
        self.write("preload_config", f"* * * * port={ports[0]} via=none\n* * * *\n")
        client = self.agent("--promote-after=5")
        for port, reason in zip(ports, ("excluded", "same_host")):
            self.ask(client, f"connect({port}, kind=socket.SOCK_DGRAM)")
            self.ask(client, "[send(1) for _ in range(9)]")
            self.assertEqual(self.ask(client, "info()")["reason"], reason)

    def test_check_shows_them(self):
        self.write("preload_config", "* * STREAM * port=80, 6000-6010 peer=10.1.2.3/8 via=none\n"
                                     "* * * * handshake=native\n")
        done = self.call(RUN, "--check", "sh", status=1)
        self.assertIn("TCP, TCP6 sockets of sh, with port=80,6000-6010 peer=10.0.0.0/8",
                      done.stdout)
        self.assertRegex(done.stdout, r"Other TCP, TCP6 sockets of sh\n.*\n +handshake +auto")
        self.assertRegex(done.stdout, r"UDP, UDP6, AF_IB sockets of sh\n.*\n +handshake +native")
        self.assertIn("preload_config:1: the handshake is chosen before", done.stdout + done.stderr)


class Switch(Agents):
    def test_checked_traffic_goes_off_and_on_at_either_end(self):
        server, client = self.pair("epoll")
        self.ask(client, "pump(), promote()")
        for end in (client, server):
            self.assertEqual(self.switch("off", end).stdout, f"{end.pid} python3: off\n")
            self.ask(client, "until(send_path='kernel', receive_path='kernel'), stop()")
            self.assert_by_tcp(client)
            self.assertEqual(self.connections(end)[0]["reason"], "switched_off")
            self.ask(client, "pump()")
            self.switch("on", end)
            self.ask(client, "promote()")
        self.ask(client, "stop()")
        self.assert_by_lane(client)

    def test_an_idle_client_with_unread_bytes_and_a_blocked_server(self):
        for index in (0, 1):
            ends = server, client = self.pair()
            self.ask(client, "promote(), send(5000)")
            self.switch("off", ends[index])
            self.eventually(lambda: {(row["send_path"], row["receive_path"])
                                     for row in self.connections(*ends)}, {("kernel", "kernel")})
            self.ask(client, "receive(5000)")
            self.assert_by_tcp(client)

    def test_a_long_time_off_does_not_put_off_the_next_lane(self):
        server, client = self.pair()
        self.switch("off", server)
        self.ask(client, "exchange(1200, 60_000), exchange(33_000, 1)")
        before = self.ask(client, "until(peer_reason='switched_off')")["sent"]
        self.switch("on", server)
        # Its calls and bytes have then yet to reach their next doubling.
        self.assertLess(self.ask(client, "promote()")["sent"] - before, 25_000_000)

    def test_a_process_with_no_thread_and_its_later_children(self):
        server, client = self.agent(), self.agent()
        self.switch("off", server)
        self.assertEqual(os.listdir(f"/proc/{server.pid}/task"), [str(server.pid)])
        self.assertTrue(self.report(server)["processes"][0]["switched_off"])
        port = self.ask(server, "serve('fork')")
        self.ask(client, f"connect({port})")
        self.assert_by_tcp(client, 1500)
        self.switch("on", server)
        self.ask(client, f"connect({port})")
        self.assert_by_lane(client)

    def test_short_connections_stop_taking_spare_lanes(self):
        server, client = self.pair()
        churn = f"[(close(), connect({server.port}), exchange(60), info())[3] for _ in range(30)]"
        self.ask(client, "promote()")
        self.eventually(lambda: any(row["lane_sent"] for row in self.ask(client, churn)), True)
        self.switch("off", server)
        self.assertFalse(any(row["lane_sent"] for row in self.ask(client, churn)))

    def test_it_beats_require(self):
        server, client = self.pair(server_flags=["--require"], client_flags=["--require"])
        self.assert_by_lane(client)
        self.switch("off", server), self.switch("off", client)
        self.assert_by_tcp(client)
        self.ask(client, f"connect({server.port})")
        self.assert_by_tcp(client)

    def test_a_stopped_process_obeys_when_it_continues(self):
        server, client = self.pair()
        self.ask(client, "promote()")
        self.freeze(server)
        self.assertIn("yet to return 1 socket", self.switch("off", server, status=1).stderr)
        server.send_signal(signal.SIGCONT)
        self.ask(client, "until(send_path='kernel', receive_path='kernel')")
        self.assert_by_tcp(client)

    def test_only_its_user_and_root(self):
        self.need_root()
        library, stat, script = (shutil.copy(part, self.directory)
                                 for part in (LIBRARY, STAT, HERE / "agent.py"))
        # Users of our own, since --all would reach the processes of other tests.
        owner, stranger = ({"user": number, "group": number, "extra_groups": [], "cwd": "/"}
                           for number in (40000 + os.getpid() % 10000, 50000 + os.getpid() % 10000))
        server, client = self.pair(launcher=("env", f"LD_PRELOAD={library}"), script=script,
                                   **owner)
        self.ask(client, "promote()")
        self.call(stat, "--off", "--pid", server.pid, status=1, **stranger)
        self.assertIn("no preloaded", self.call(stat, "--off", "--all", **stranger).stdout)
        self.assert_by_lane(client)
        self.assertEqual(self.call(stat, "--off", "--all", **owner).stdout.count(": off\n"), 2)
        self.assert_by_tcp(client)
        self.switch("on", server), self.switch("on", client)
        self.assert_by_lane(client)

    def test_another_network_namespace(self):
        self.need_root()
        both = self.agent(before=("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"',
                                  "sh"))
        self.ask(both, "connect(serve()), promote()")
        self.switch("off", both)
        self.assert_by_tcp(both)

    def test_mistakes(self):
        for arguments in (["--off"], ["--all"], ["--on", "--off", "-p", "1"],
                          ["--on", "--json", "-p", "1"], ["--on", "--all", "-p", "1"]):
            with self.subTest(arguments):
                self.assertTrue(self.call(STAT, *arguments, status=2).stderr)
        plain = self.agent(launcher=())
        self.assertIn("has not loaded", self.switch("off", plain, status=1).stderr)
        cramped = self.agent(before=("prlimit", "--locks=0"))
        self.assertIn("ulimit -x", self.switch("off", cramped, status=1).stderr)


class Reasons(Agents):
    def test_the_end_of_a_connection_leaves_its_reason(self):
        server = self.agent(launcher=())
        port = self.ask(server, "serve()")
        for ending in ("close()", "connections[0].shutdown(socket.SHUT_WR)", "0"):
            client = self.agent("--stats", stderr=PIPE)
            self.ask(client, f"connect({port}), exchange(300), {ending}")
            self.assertRegex(self.summary(client), r"1 on the kernel: .*\(peer_silent\)\n$")

    def test_a_peer_that_declines_says_why(self):
        for style, reason in [("stdio", "stdio"), ("option", "socket_option")]:
            server, client = self.pair(style, client_flags=["--stats", "-v"], stderr=PIPE)
            state = self.ask(client, "until(reason='peer_declined')")
            self.assertEqual(state["peer_reason"], reason)
            self.assertEqual(state["tcp_received"], state["received"])
            row = self.connections(client)[0]
            self.assertEqual((row["reason"], row["peer_reason"]), ("peer_declined", reason))
            self.assertIn(f'reason="peer_declined",peer_reason="{reason}"}} 1',
                          self.call(STAT, "--prometheus", "-p", client.pid).stdout)
            text = self.summary(client)
            self.assertIn(f"receives by kernel: the peer declined with {reason}: ", text)
            self.assertRegex(text, rf"1 on the kernel: .* with {reason}: .*\(peer_declined\)")

    def test_a_peer_on_an_ipv6_socket_gives_the_same_reasons(self):
        skip_without_ipv6()
        for launcher, style, reasons in [({"launcher": ()}, "block", ("peer_silent", "")),
                                         ({}, "stdio", ("peer_declined", "stdio")),
                                         ({}, "option", ("peer_declined", "socket_option"))]:
            server, client = self.agent(**launcher), self.agent()
            port = self.ask(server, f"serve({style!r}, '::')")
            self.ask(client, f"connect({port}), exchange(300)")
            state = self.ask(client, f"until(reason={reasons[0]!r})")
            self.assertEqual((state["reason"], state["peer_reason"]), reasons)

    @unittest.skipIf(os.path.exists("/dev/infiniband"), "this host has an RDMA device")
    def test_a_peer_that_wants_rdma_and_has_no_device_says_so(self):
        server, client = self.agent("--via=rdma"), self.agent()
        self.ask(client, f"connect({self.ask(server, 'serve()')}), exchange(600)")
        state = self.ask(client, "until(reason='peer_declined')")
        self.assertEqual(state["peer_reason"], "no_rdma_device")

    def test_a_program_that_has_overwritten_its_environment(self):
        erase = ("[ctypes.memset(int(a), 0, int(b) - int(a)) and 0 "
                 "for a, b in [open('/proc/self/stat').read().split()[49:51]]]")
        server, client = self.pair(client_flags=["--via", "none"])
        self.ask(client, erase + ", exchange(200, 50_000)")
        self.assertEqual(self.connections(client)[0]["reason"], "excluded")

    def test_a_program_with_a_library_that_must_see_its_calls(self):
        neighbour = BUILD / "tests/conformance/libdefines-recv.so"
        both = self.agent(launcher=("env", f"LD_PRELOAD={LIBRARY}:{neighbour}"))
        self.ask(both, "connect(serve()), exchange(200, 50_000)")
        self.assertEqual([row["reason"] for row in self.connections(both)], ["other_library"] * 2)

    def test_a_summary_has_the_programs_name(self):
        client = self.agent("--stats", stderr=PIPE)
        self.assertIn("summary of python3[", client.communicate("leave_from_a_thread('io')\n")[1])

    def test_a_download_that_ends_on_a_lane_counts_under_it(self):
        server = self.agent("--promote-after=0")
        port = self.ask(server, "serve()")
        client = self.agent("--stats", "--promote-after=0", stderr=PIPE)
        rows = self.ask(client, f"[(connect({port}), exchange(n + 1), n % 4 or promote(), "
                                "info(), close())[3] for n in range(40)]")
        by_tcp = sum(row["tcp_received"] + row["sent"] - row["lane_sent"] for row in rows)
        self.assertGreater(sum(row["lane_received"] for row in rows), 0)
        size, unit = re.search(r"kernel +([\d.]+) (\w+)", self.summary(client)).groups()
        scale = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}[unit]
        self.assertAlmostEqual(float(size), by_tcp / scale, delta=0.11)


class Totals(Agents):
    def test_they_outlive_sockets_and_agree_with_the_kernel(self):
        server, client = self.pair()
        self.assertEqual(self.totals(client)["promotions"], 0)
        rows = [self.ask(client, "exchange(3), info(), close()")[1]]
        self.ask(client, f"connect({server.port}), promote(), exchange(50)")
        self.switch("off", client)
        rows.append(self.ask(client, "exchange(100), info(), close()")[1])
        totals = self.totals(client)
        by_tcp = sum(row["tcp_received"] + row["sent"] - row["lane_sent"] for row in rows)
        self.assertEqual(totals["bytes"]["kernel"], by_tcp)
        self.assertEqual(totals["bytes"]["shm"] - totals["resent_bytes"],
                         2 * sum(row["sent"] for row in rows) - by_tcp)
        self.assertEqual((totals["promotions"], totals["returns"], totals["lane_failures"]),
                         (1, {"switched_off": 1}, 0))

    def test_a_pause_takes_nothing_away(self):
        server, client = self.pair()
        self.ask(client, "promote()")
        self.freeze(server)
        state = self.ask(client, "info(), send(9000)")[0]
        written = self.totals(client)["bytes"]["shm"]
        self.eventually(lambda: self.totals(client)["pauses"], state["pauses"] + 1)
        totals = self.totals(client)
        self.assertEqual(totals["bytes"]["shm"], written)
        self.assertGreaterEqual(totals["resent_bytes"], 9000)
        self.assertEqual((totals["promotions"], totals["returns"]), (1, {}))

    def test_metrics_and_the_version(self):
        version = self.call(STAT, "--version").stdout.split()[-1]
        server, client = self.pair()
        labels = f'pid="{client.pid}",program="python3"'
        for promotions, step in enumerate(("0", "promote(), close()")):
            self.ask(client, step)
            text = self.call(STAT, "--prometheus", "-p", client.pid).stdout
            self.assertIn(f'rspreload_info{{{labels},version="{version}"}} 1\n', text)
            self.assertIn(f"rspreload_promotions_total{{{labels}}} {promotions}\n", text)
            self.assertIn(f"rspreload_lane_failures_total{{{labels}}} 0\n", text)
        manual = "".join(page.read_text() for page in (SOURCE / "docs").glob("*.md"))
        named = set(re.findall(r"\brspreload_\w+_total", manual))
        self.assertIn("rspreload_lane_failures_total", named)
        self.assertLessEqual(named, set(re.findall(r"# TYPE (\w+)", text)))


if __name__ == "__main__":
    unittest.main()
