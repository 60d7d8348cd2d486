"""Native sockets and processes: what works, and what fails without harming anyone else."""

import ctypes
import errno
import itertools
import os
import select
import signal
import socket
import subprocess
import threading
import time

from native_support import (HOST, LANE, Case, eventually, in_child, info, install_filter, libc,
                            native_only, read_all, roce_only, wait_for)


def rdma_listeners(port):
    """The threads that made them."""
    listing = subprocess.check_output(["rdma", "resource", "show", "cm_id"], text=True, env={
        "PATH": os.environ["PATH"]})
    return [int(line.split(" pid ")[1].split()[0]) for line in listing.splitlines()
            if "LISTEN" in line and f":{port} " in line and " pid " in line]


class Processes(Case):
    def await_listener(self, port, processes):
        if LANE:
            eventually(lambda: any(os.path.exists(f"/proc/{process}/task/{thread}")
                                   for thread in rdma_listeners(port) for process in processes))

    def echo_once(self, listener):
        with listener.accept()[0] as server:
            server.send(server.recv(9))

    def test_exit_without_close_delivers(self):
        listener = self.listener()

        def send():
            client = socket.create_connection(address)
            client.sendall(bytes(3_000_000))
            client.detach()

        address = listener.getsockname()
        child = in_child(send)
        self.assertEqual(len(read_all(self.accept(listener))), 3_000_000)
        self.assert_succeeds(child)

    def test_a_blocked_reader_does_not_spoil_the_end(self):
        listener = self.listener()

        def send(closes, execs):
            client = socket.create_connection(address)
            threading.Thread(target=os.read, args=(client.fileno(), 1), daemon=True).start()
            time.sleep(0.2)
            client.sendall(bytes(1_000_000))
            client.close() if closes else client.detach()
            if execs:
                os.execv("/bin/true", ["true"])

        address = listener.getsockname()
        for closes, execs in itertools.product((False, True), repeat=2):
            with self.subTest(closes=closes, execs=execs):
                child = in_child(lambda: send(closes, execs))
                self.assertEqual(len(read_all(self.accept(listener))), 1_000_000)
                self.assert_succeeds(child)

    def test_an_exec_closes_cleanly_and_a_failed_one_does_not(self):
        listener = self.listener()

        def send():
            client = socket.create_connection(address)
            client.sendall(bytes(500_000))
            self.assertRaises(OSError, os.execv, "/nonexistent", ["nonexistent"])
            client.sendall(bytes(500_000))
            os.execv("/bin/true", ["true"])

        address = listener.getsockname()
        child = in_child(send)
        self.assertEqual(len(read_all(self.accept(listener))), 1_000_000)
        self.assert_succeeds(child)

    @native_only
    def test_a_killed_peer_resets_a_blocked_reader(self):
        listener = self.listener()
        address = listener.getsockname()

        def die():
            with socket.create_connection(address) as client:
                client.send(b"last")
                client.recv(1)
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)

        child = in_child(die)
        server = self.accept(listener)
        self.assertEqual(server.recv(9), b"last")
        server.send(b"x")
        self.assert_fails(errno.ECONNRESET, server.recv, 1)
        os.waitpid(child, 0)

    def test_a_child_that_only_closes_disturbs_nothing(self):
        client, server = self.pair()
        self.assert_succeeds(in_child(client.close))
        subprocess.check_call(["/bin/true"])
        self.assert_talks(client, server)

    def test_a_listener_survives_daemonising(self):
        ours, theirs = map(self.keep, socket.socketpair())

        def start():
            listener = socket.create_server((HOST, 0))
            port = listener.getsockname()[1]
            daemon = in_child(lambda: self.echo_once(listener))
            theirs.send(b"%d %d" % (port, daemon))

        self.assert_succeeds(in_child(start))
        port, daemon = map(int, ours.recv(99).split())
        self.await_listener(port, [daemon])
        client = self.keep(socket.create_connection((HOST, port)))
        self.assert_on_lane(client)
        client.send(b"hello")
        self.assertEqual(read_all(client), b"hello")

    def test_workers_serve_while_the_parent_only_waits(self):
        listener = self.listener()
        address = listener.getsockname()
        workers = [in_child(lambda: self.echo_once(listener)) for _ in range(2)]
        while workers:
            self.await_listener(address[1], workers)
            client = self.keep(socket.create_connection(address))
            self.assert_on_lane(client)
            client.send(b"hello")
            self.assertEqual(read_all(client), b"hello")
            workers.remove(os.wait()[0])

    @native_only
    def test_a_child_cannot_use_its_parents_connection(self):
        client, server = self.pair()

        def touch():
            self.assert_fails(errno.EOPNOTSUPP, client.send, b"x")
            self.assert_fails(errno.EOPNOTSUPP, client.recv, 1)
            self.assert_fails(errno.EOPNOTSUPP, client.shutdown, socket.SHUT_RDWR)
            self.assertTrue(wait_for(client, select.POLLIN) & select.POLLERR)

        self.assert_succeeds(in_child(touch))
        self.assert_talks(client, server)

    @native_only
    def test_a_connection_cannot_leave(self):
        client, server = self.pair()
        first, _ = map(self.keep, socket.socketpair())
        self.assert_fails(errno.EOPNOTSUPP, socket.send_fds, first, [b"."], [client.fileno()])
        self.assert_fails(errno.EOPNOTSUPP, client.send, b"x", socket.MSG_OOB)
        libc.fdopen.restype = ctypes.c_void_p
        self.assertIsNone(libc.fdopen(client.fileno(), b"r+"))
        self.assertEqual(ctypes.get_errno(), errno.EOPNOTSUPP)
        self.assert_fails(errno.EOPNOTSUPP, os.dup2, client.fileno(), 0)
        writer = subprocess.run(["/bin/bash", "-c", f"echo lost >&{client.fileno()}"],
                                pass_fds=[client.fileno()], stderr=subprocess.DEVNULL)
        self.assertNotEqual(writer.returncode, 0)
        self.assert_talks(client, server)

    @native_only
    def test_a_passed_listener_goes_on_over_tcp(self):
        listener = self.listener()
        first, second = map(self.keep, socket.socketpair())
        socket.send_fds(first, [b"."], [listener.fileno()])
        received = self.keep(socket.socket(fileno=socket.recv_fds(second, 1, 1)[1][0]))
        self.assertEqual(info(listener), ("kernel", "passed"))
        self.assertEqual(rdma_listeners(listener.getsockname()[1]), [])
        self.assertEqual(received.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN), 1)

    def test_a_filter_drops_no_connection_that_waits(self):
        def serve():
            listener = self.listener()
            client = self.fresh()
            client.connect(listener.getsockname())
            self.assertTrue(wait_for(listener, select.POLLIN))
            install_filter()
            self.assertTrue(wait_for(listener, select.POLLIN))
            self.assert_talks(client, self.accept(listener))

        self.assert_succeeds(in_child(serve))

    @native_only
    @roce_only
    def test_the_backlog_is_bounded(self):
        listener = self.listener(backlog=2)
        clients = [self.keep(socket.create_connection(listener.getsockname())) for _ in range(5)]
        self.assertEqual([info(client)[0] for client in clients], [LANE] * 3 + ["kernel"] * 2)
        for client in clients:
            client.send(b"x")
        for _ in clients:
            self.assertEqual(self.keep(listener.accept()[0]).recv(9), b"x")
