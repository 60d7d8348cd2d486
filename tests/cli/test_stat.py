"""rsocket-stat, against real preloaded processes."""

import json
import re
import shutil
import signal
import unittest

from common import LIBRARY, PAIR, RUN, STAT, ToolTest


class Stat(ToolTest):
    def sockets(self, process, *options, **call_options):
        text = self.call(STAT, "--json", "--pid", process.pid, *options, **call_options).stdout
        return json.loads(text.splitlines()[-1])["sockets"]

    def reasons(self, process):
        return [socket["reason"] for socket in self.sockets(process)]

    def test_quiet_sockets(self):
        process = self.start(RUN, *PAIR, "connect", "exchange=2", "udp", "wait")
        listener, client, server, datagram = self.sockets(process)
        address = f"127.0.0.1:{json.loads(process.line)['port']}"
        self.assertEqual((listener["reason"], listener["local"], listener["peer"]),
                         ("listening", address, None))
        self.assertEqual((client["peer"], client["local"]), (address, server["peer"]))
        self.assertEqual((client["send_path"], client["reason"]), ("kernel", "below_threshold"))
        self.assertEqual(client["bytes"], {"kernel": {"sent": 2000, "received": 2000}})
        self.assertEqual((datagram["protocol"], datagram["bytes"]), ("udp", {"kernel": None}))

    def test_every_byte_is_counted_once_and_the_kernels_count_stands_still(self):
        process = self.start(RUN, *PAIR, "connect", "promote", "wait", "exchange=50", "wait")
        before = self.sockets(process)[1:]
        print(file=process.stdin, flush=True)
        sent = json.loads(process.stdout.readline())["sent"]
        after = self.sockets(process)[1:]
        self.assertEqual(len(after), 2)
        for old, new in zip(before, after):
            self.assertEqual((new["send_path"], new["receive_path"], new["reason"]),
                             ("shm", "shm", None))
            self.assertEqual(new["bytes"]["kernel"], old["bytes"]["kernel"])
            for way in ("sent", "received"):
                self.assertEqual(new["bytes"]["kernel"][way] + new["bytes"]["shm"][way], sent)

    def test_a_returned_socket_says_why_and_keeps_its_lane_bytes(self):
        process = self.start(RUN, *PAIR, "connect", "promote", "stdio", "wait=forever")
        client = self.sockets(process)[0]
        self.assertEqual((client["fd"], client["send_path"], client["reason"]),
                         (0, "kernel", "stdio"))
        self.assertGreaterEqual(client["bytes"]["shm"]["sent"], 100_000)

    def test_reasons_from_the_configuration(self):
        self.write("preload_config", "python * DGRAM * via=none\n")
        process = self.start(RUN, *PAIR, "udp", "wait")
        self.assertEqual(self.reasons(process), ["no_rule", "excluded"])

    def test_the_board_grows_and_forgets_closed_sockets(self):
        process = self.start("prlimit", "--nofile=2048:", RUN, "--promote-after=0", *PAIR,
                             "connect=300", "promote", "close", "wait")
        self.assertEqual(self.reasons(process), ["listening"] + [None] * 598)

    def test_stopped_and_dead_processes(self):
        process = self.start(RUN, *PAIR, "connect", "promote", "wait")
        process.send_signal(signal.SIGSTOP)
        self.assertRegex(self.call(STAT).stdout, rf"(?m)^{process.pid} +python3 .* shm .*iB$")
        process.kill()
        process.wait()
        self.assertNotRegex(self.call(STAT).stdout, rf"(?m)^{process.pid} ")
        self.assertIn("no such", self.call(STAT, "-p", process.pid, status=1).stderr)

    def test_a_process_without_the_library(self):
        process = self.start(*PAIR, "connect", "wait")
        self.assertNotRegex(self.call(STAT).stdout, rf"(?m)^{process.pid} ")
        self.assertIn("has not loaded", self.call(STAT, "-p", process.pid, status=1).stderr)

    def test_watch_gives_rates(self):
        process = self.start(RUN, *PAIR, "connect", "promote", "busy")
        rates = self.sockets(process, "--watch", 1, "--count", 1)[1]["bytes_per_second"]
        self.assertGreater(rates["lane"], 0)
        self.assertEqual(rates["kernel"], 0)
        text = self.call(STAT, "-p", process.pid, "-w", 0.05, "-c", 3).stdout
        self.assertEqual(text.count("LANE/s"), 3)

    def test_prometheus(self):
        process = self.start(RUN, *PAIR, "connect", "promote", "wait")
        text = self.call(STAT, "--prometheus", "-p", process.pid).stdout
        self.assertIn(f'rspreload_sockets{{pid="{process.pid}",program="python3",path="shm",'
                      'reason=""} 2\n', text)
        counts = re.findall(r'(?m)^rspreload_socket_bytes_total\{.*direction="sent"\} (\d+)$', text)
        self.assertEqual(sum(map(int, counts)), 2 * json.loads(process.line)["sent"])

    def test_names_stay_text(self):
        odd = self.start(RUN, *PAIR, "name=" + b'a"\\\n\x1b[m\xff\xc3\xa9'.hex(), "wait")
        self.assertEqual(self.sockets(odd)[0]["program"], 'a"\\\n\x1b[m\ufffd\xe9')
        table = self.call(STAT, "-p", odd.pid).stdout
        self.assertIn('a"\\\\x0a\\x1b[m\ufffd\xe9', table)
        self.assertEqual(table.count("\n"), 2)
        text = self.call(STAT, "--prometheus", "-p", odd.pid).stdout
        for line in text.splitlines():
            self.assertRegex(line, r'^(# .*|\w+\{(\w+="([^"\\]|\\[\\"])*",?)+\} \d+)$')
        number = self.start(RUN, *PAIR, "name=" + b"007".hex(), "wait")
        self.assertEqual(self.sockets(number)[0]["program"], "007")

    def test_a_damaged_board(self):
        for board, reason in [("2," + "ff" * 120, "below_threshold"),
                              ("2," + "00" * 26 + "fe", "other_release"),
                              ("1,", "other_release")]:
            process = self.start(RUN, *PAIR, "connect", "board=" + board, "wait")
            self.assertEqual(self.reasons(process)[1], reason)

    def test_users_see_their_own_and_root_sees_all(self):
        self.need_root()
        library, stat, program = (shutil.copy(part, self.directory)
                                  for part in (LIBRARY, STAT, PAIR[-1]))
        nobody = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
        theirs = self.start("env", f"LD_PRELOAD={library}", *PAIR[:-1], program, "connect",
                            "promote", "wait", **nobody)
        roots = self.start(RUN, *PAIR, "wait")

        def seen(**user):
            sockets = json.loads(self.call(stat, "--json", **user).stdout)["sockets"]
            return {(socket["pid"], socket["send_path"]) for socket in sockets
                    if socket["pid"] in (theirs.pid, roots.pid)}

        self.assertEqual(seen(**nobody), {(theirs.pid, "kernel"), (theirs.pid, "shm")})
        self.assertEqual(seen(), seen(**nobody) | {(roots.pid, "kernel")})
        self.assertIn("only root", self.call(stat, "-p", roots.pid, status=1, **nobody).stderr)

    def test_another_network_namespace(self):
        self.need_root()
        process = self.start("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh",
                             RUN, *PAIR, "connect", "exchange", "wait")
        self.assertEqual(self.sockets(process)[1]["bytes"]["kernel"]["sent"], 1000)

    def test_mistakes(self):
        for arguments in (["--pid", "x"], ["--pid", "0"], ["--watch", "0"], ["--watch", "nan"],
                          ["--count", "1"], ["--json", "--prometheus"], ["stray"]):
            with self.subTest(arguments):
                self.assertTrue(self.call(STAT, *arguments, status=2).stderr)


if __name__ == "__main__":
    unittest.main()
