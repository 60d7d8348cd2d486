"""rsocket-fabric within one host. The lab runs it between two."""

import socket
import struct
import subprocess
import threading
import unittest

from common import BUILD, ToolTest

FABRIC = BUILD / "tools/rsocket-fabric"
GREETING = b"rsocket-fabric 1\n\0"


class Fabric(ToolTest):
    def listener(self):
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        return listener, listener.getsockname()[1]

    def free_port(self):
        listener, port = self.listener()
        listener.close()
        return port

    def serve(self):
        port = self.free_port()
        return port, self.start(FABRIC, "-b", "127.0.0.1", "-p", port,
                                stderr=subprocess.STDOUT)

    def test_both_ends_report_whatever_the_hosts_rules_are(self):
        self.write("preload_config", "* * * * via=none\n")
        port, server = self.serve()
        self.assertIn(f"rsocket-fabric --port {port} 127.0.0.1", server.line)
        done = self.call(FABRIC, "-p", port, "-t", "0.02", "127.0.0.1", env={"RS_VIA": "none"})
        self.assertRegex(done.stdout, r"(?s)are on shm.*verify +ok.* us .* us .*(MB/s.*){4}"
                                      "no fabric was checked")
        self.assertEqual(done.stderr, "")
        self.assertEqual((server.stdout.read(), server.wait()), (done.stdout, 0))

    def test_nobody_is_waiting(self):
        done = self.call(FABRIC, "-p", self.free_port(), "127.0.0.1", status=1)
        self.assertRegex(done.stdout, "connect +FAILED.*refused\nremedy +Start rsocket-fabric")

    def test_another_program_has_the_port(self):
        listener, port = self.listener()
        done = self.call(FABRIC, "-b", "127.0.0.1", "-p", port, status=1)
        self.assertIn("already in use", done.stderr)

        def answer():
            with listener.accept()[0] as connection:
                connection.sendall(b"SSH-2.0-something else\r\n")
                connection.recv(100)
        threading.Thread(target=answer, daemon=True).start()
        done = self.call(FABRIC, "-p", port, "127.0.0.1", status=1)
        self.assertIn("not this version", done.stdout)

    def client(self, port):
        """Plays a client without the library, and gives its two connections."""
        first = self.enterContext(socket.create_connection(("127.0.0.1", port)))
        first.sendall(GREETING)
        self.assertEqual(first.recv(len(GREETING), socket.MSG_WAITALL), GREETING)
        return first, self.enterContext(socket.create_connection(("127.0.0.1", port)))

    def test_wrong_bytes_are_noticed_and_a_report_stays_text(self):
        port, server = self.serve()
        first, second = self.client(port)
        first.sendall(struct.pack("!BBII", 3, 1, 64, 1))
        second.sendall(bytes(64))
        self.assertEqual(second.recv(65, socket.MSG_WAITALL)[64], 0)
        first.sendall(struct.pack("!BBII", 5, 0, 5, 1) + b"\x1b[2J\n")
        self.assertEqual((server.stdout.read(), server.wait()), ("\\x1b[2J\n", 1))

    def test_bad_requests(self):
        for request, words in ((0, 0, 1 << 30, 1), "bad size"), ((99, 0, 1, 1), "unknown request"):
            port, server = self.serve()
            self.client(port)[0].sendall(struct.pack("!BBII", *request))
            self.assertIn(words, server.stdout.read())
            self.assertEqual(server.wait(), 1)

    def test_usage(self):
        self.assertIn("--wait", self.call(FABRIC, "--help").stdout)
        for words in (["-p", "0"], ["-t", "1"], ["-t", "nan", "127.0.0.1"], [""],
                      ["-b", "127.0.0.1", "127.0.0.1"], ["127.0.0.1", "127.0.0.1"]):
            self.assertTrue(self.call(FABRIC, *words, status=2).stderr)


if __name__ == "__main__":
    unittest.main()
