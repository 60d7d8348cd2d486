"""What the native handshake's socket tests share."""

import contextlib
import ctypes
import os
import resource
import select
import socket
import struct
import time
import traceback
import unittest

HOST = os.environ["LAB_A"]
HOST6 = os.environ["LAB_A6"]
# Unset when the cases run on the kernel, which is their oracle.
LANE = os.environ.get("EXPECTED_PATH")
PATIENCE = 60
SOL_RDMA = 0x10000
RDMA_SQSIZE, RDMA_RQSIZE, RDMA_INLINE, RDMA_IOMAPSIZE, RDMA_ROUTE = range(5)

libc = ctypes.CDLL(None, use_errno=True)
native_only = unittest.skipUnless(LANE, "the kernel has no such thing")
# A second listener on an iWARP listener's port is impossible, and so is a harmless dial.
roce_only = unittest.skipIf(LANE == "iwarp", "iWARP shares TCP's ports")


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def figures(sock):
    return struct.unpack_from("8s8sQQ32s", sock.getsockopt(0x10001, 1, 224))


def info(sock):
    """The path and the reason."""
    path, _, _, _, reason = figures(sock)
    return path.split(b"\0")[0].decode(), reason.split(b"\0")[0].decode()


def lane_sent(sock):
    return figures(sock)[2] if LANE else 0


def plain_socket():
    """A socket that the library leaves to the kernel."""
    first, second = socket.socketpair()
    if os.fork() == 0:
        second.set_inheritable(True)
        script = f"""import socket
made = socket.socket()
socket.send_fds(socket.socket(fileno={second.fileno()}), [b"."], [made.fileno()])"""
        os.execve("/usr/bin/python3", ["/usr/bin/python3", "-IS", "-c", script], {})
    with first, second:
        descriptors = socket.recv_fds(first, 1, 1)[1]
    os.wait()
    return socket.socket(fileno=descriptors[0])


def wait_for(sock, events, seconds=PATIENCE):
    poller = select.poll()
    poller.register(sock, events)
    return sum(bits for _, bits in poller.poll(seconds * 1000))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def fill(sock):
    """Sends until the socket stays full, and returns the count."""
    total = 0
    while wait_for(sock, select.POLLOUT, 0.5):
        total += sock.send(bytes(1 << 16), socket.MSG_DONTWAIT)
    return total


def install_filter():
    """One that allows every call."""
    allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7fff0000))
    checked(libc.prctl(38, 1, 0, 0, 0))  # PR_SET_NO_NEW_PRIVS
    checked(libc.prctl(22, 2, struct.pack("HP", 1, ctypes.addressof(allow))))  # PR_SET_SECCOMP


@contextlib.contextmanager
def no_free_descriptor():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with contextlib.ExitStack() as taken:
        with contextlib.suppress(OSError):
            while True:
                taken.callback(os.close, os.dup(0))
        yield


def in_child(function):
    """Forks a child that runs `function` and leaves through exit()."""
    child = os.fork()
    if child == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            libc.exit(1)
        libc.exit(0)
    return child


class Case(unittest.TestCase):
    def keep(self, sock):
        self.addCleanup(sock.close)
        return sock

    def fresh(self, family=socket.AF_INET):
        return self.keep(socket.socket(family))

    def listener(self, host=HOST, family=socket.AF_INET, backlog=8):
        sock = self.fresh(family)
        sock.bind((host, 0))
        sock.listen(backlog)
        return sock

    def accept(self, listener):
        sock = self.keep(listener.accept()[0])
        self.assert_on_lane(sock)
        return sock

    def pair(self):
        with self.listener() as listener:
            client = self.fresh()
            client.connect(listener.getsockname())
            self.assert_on_lane(client)
            return client, self.accept(listener)

    def assert_on_lane(self, sock):
        if LANE:
            self.assertEqual(info(sock), (LANE, ""))

    def assert_talks(self, first, second):
        for sender, receiver in (first, second), (second, first):
            sender.sendall(b"hello")
            self.assertTrue(wait_for(receiver, select.POLLIN) & select.POLLIN)
            self.assertEqual(receiver.recv(9), b"hello")

    def assert_fails(self, number, function, *arguments):
        with self.assertRaises(OSError) as caught:
            function(*arguments)
        self.assertEqual(caught.exception.errno, number, caught.exception)

    def assert_succeeds(self, child):
        self.assertEqual(os.waitpid(child, 0)[1], 0)
