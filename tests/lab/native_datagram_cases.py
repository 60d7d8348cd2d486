"""A native datagram socket that another program inherits, or whose process is confined."""

import contextlib
import os
import resource
import select
import socket
import subprocess
import unittest

from native_support import (HOST, LANE, PATIENCE, Case, eventually, in_child, info, install_filter,
                            lane_sent, libc, no_free_descriptor, wait_for)

# It answers with send(), so it must know that the socket is connected, and through a copy.
HEIR = """import socket, sys
first, copy = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
while (text := first.recv(99)) != b"end":
    copy.send(b"heir " + text)"""
QUEUED = [b"%02d" % number for number in range(40)]


def heir_of(sock):
    sock.set_inheritable(True)
    copy = os.dup(sock.fileno())
    os.set_inheritable(copy, True)
    return ["/usr/bin/python3", "-IS", "-c", HEIR, str(sock.fileno()), str(copy)]


def by_exec(sock):
    command = heir_of(sock)
    os.execv(command[0], command)


def after_a_failed_exec(sock):
    command = heir_of(sock)
    try:
        os.execv("/nonexistent", command)
    except FileNotFoundError:
        os.execv("/usr/bin/env", ["env", *command])


def after_a_shortage(sock):
    with no_free_descriptor():
        pass
    by_exec(sock)


def by_fork_and_exec(sock):
    """The parent keeps the socket, and reads no more."""
    assert os.waitpid(in_child(lambda: by_exec(sock)), 0)[1] == 0


def by_spawn(sock):
    command = heir_of(sock)
    child = os.posix_spawn(command[0], command, os.environ)
    assert os.waitpid(child, 0)[1] == 0


def by_vfork(sock):
    command = heir_of(sock)
    subprocess.run(command, pass_fds=[int(number) for number in command[-2:]], check=True)


def on_ud(sock):
    return LANE != "rc" or info(sock)[0] == "ud"


class Datagrams(Case):
    def bound(self):
        sock = self.keep(socket.socket(type=socket.SOCK_DGRAM))
        sock.bind((HOST, 0))
        return sock

    def hand_over(self, pass_on):
        sender = self.bound()
        sender.settimeout(PATIENCE)
        address = sender.getsockname()
        here, there = map(self.keep, socket.socketpair())

        def receive():
            sock = self.bound()
            sock.connect(address)
            sock.send(b"hello")
            while (text := sock.recv(99)) != b"stop":
                sock.send(text)
            there.send(b".")
            there.recv(1)
            pass_on(sock)

        def answered(prefix):
            sender.send(b"ping")
            self.assertEqual(sender.recv(99), prefix + b"ping")
            return on_ud(sender)

        child = in_child(receive)
        sender.connect(sender.recvfrom(99)[1])
        eventually(lambda: answered(b""))
        sender.send(b"stop")
        self.assertTrue(wait_for(here, select.POLLIN))
        before = lane_sent(sender)
        for text in QUEUED:
            sender.send(text)
        self.assertTrue(on_ud(sender))
        if LANE == "rc":
            self.assertGreater(lane_sent(sender) - before, len(b"".join(QUEUED)) // 2)
        here.send(b".")
        # The one that probes the kernel's path may overtake others.
        self.assertCountEqual([sender.recv(99) for _ in QUEUED], [b"heir " + t for t in QUEUED])
        eventually(lambda: answered(b"heir "))
        sender.send(b"end")
        self.assert_succeeds(child)

    def test_queued_datagrams_reach_the_next_program(self):
        for pass_on in (by_exec, after_a_failed_exec, after_a_shortage, by_fork_and_exec, by_spawn,
                        by_vfork):
            with self.subTest(pass_on.__name__):
                self.hand_over(pass_on)

    @unittest.skipUnless(LANE, "the kernel leaves nothing")
    def test_a_program_without_the_socket_inherits_nothing(self):
        sock = self.bound()
        for inheritable in True, False:
            sock.set_inheritable(inheritable)
            listing = subprocess.check_output(["/bin/ls", "-l", "/proc/self/fd/"], env={},
                                              close_fds=False)
            self.assertEqual(b"rspreload-datagrams" in listing, inheritable)

    def test_the_program_can_have_every_descriptor(self):
        def fill():
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            self.bound()
            self.assert_succeeds(in_child(lambda: None))
            with contextlib.suppress(OSError):
                while True:
                    os.dup(0)
            self.assertEqual([number for number in range(64) if libc.fcntl(number, 1) < 0], [])

        self.assert_succeeds(in_child(fill))

    def test_a_socket_made_under_a_filter_reads_no_header(self):
        server = self.bound()

        def ask():
            install_filter()
            sock = self.bound()
            sock.sendto(b"ping", server.getsockname())
            self.assertEqual(sock.recv(99), b"pong")

        child = in_child(ask)
        server.settimeout(PATIENCE)
        text, address = server.recvfrom(99)
        self.assertEqual(text, b"ping")
        server.sendto(b"pong", address)
        self.assert_succeeds(child)

    def test_it_waits_with_no_descriptor_to_spare(self):
        def wait():
            sock = self.bound()
            with no_free_descriptor():
                self.assertFalse(wait_for(sock, select.POLLIN, 0.1))
                sock.sendto(b"late", sock.getsockname())
                self.assertEqual(sock.recv(99), b"late")

        self.assert_succeeds(in_child(wait))

    def test_the_last_answers_of_a_server_that_has_gone_are_no_refusal(self):
        client = self.bound()

        def answer():
            sock = self.bound()
            sock.sendto(b"here", client.getsockname())
            sock.recv(99)
            for text in QUEUED[:3]:
                sock.sendto(text, client.getsockname())

        child = in_child(answer)
        client.settimeout(PATIENCE)
        client.connect(client.recvfrom(99)[1])
        client.send(b"ask")
        self.assert_succeeds(child)
        self.assertCountEqual([client.recv(99) for _ in range(3)], QUEUED[:3])
        self.assertFalse(wait_for(client, select.POLLIN, 0.2))
