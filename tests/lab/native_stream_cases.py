"""Connecting, listening and talking. These run on the kernel and on RDMA, and must agree."""

import errno
import fcntl
import os
import signal
import socket
import struct
import termios
import threading
from select import EPOLLET, EPOLLIN, EPOLLOUT, POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP, epoll
from socket import AF_INET6, IPPROTO_TCP, MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, SOL_SOCKET

from native_support import (HOST, HOST6, LANE, PATIENCE, Case, eventually, fill, info, libc,
                            plain_socket, read_all, roce_only, wait_for)

EVERYTHING = POLLIN | POLLOUT | POLLRDHUP


def queued(sock, request=termios.FIONREAD):
    return struct.unpack("i", fcntl.ioctl(sock, request, bytes(4)))[0]


class Connecting(Case):
    def test_names_match(self):
        for family, host in (socket.AF_INET, HOST), (AF_INET6, HOST6), (AF_INET6, "::ffff:" + HOST):
            listener = self.listener("", family)
            client = self.fresh(family)
            self.assert_fails(errno.ENOTCONN, client.getpeername)
            client.connect((host, listener.getsockname()[1]))
            server, address = listener.accept()
            self.assert_on_lane(self.keep(server))
            self.assertEqual(address, client.getsockname())
            self.assertEqual(address, server.getpeername())
            self.assertEqual(client.getpeername(), server.getsockname())
            self.assertEqual(address[0], host)
            self.assert_talks(client, server)

    def test_a_bound_client_keeps_its_port(self):
        listener, client = self.listener(), self.fresh()
        client.bind((HOST, 0))
        bound = client.getsockname()
        client.connect(listener.getsockname())
        self.assertEqual(self.accept(listener).getpeername(), bound)
        self.assertEqual(client.getsockopt(SOL_SOCKET, socket.SO_REUSEADDR), 0)

    def test_nonblocking_connect_needs_no_help(self):
        listener, client = self.listener(), self.fresh()
        client.setblocking(False)
        self.assertEqual(client.connect_ex(listener.getsockname()), errno.EINPROGRESS)
        server = self.accept(listener)
        self.assertEqual(wait_for(client, EVERYTHING), POLLOUT)
        self.assertEqual(client.getsockopt(SOL_SOCKET, socket.SO_ERROR), 0)
        self.assertEqual(client.connect_ex(listener.getsockname()), 0)
        self.assertEqual(client.connect_ex(listener.getsockname()), errno.EISCONN)
        self.assert_talks(client, server)

    def test_nobody_listening(self):
        with self.listener() as listener:
            address = listener.getsockname()
        self.assertEqual(self.fresh().connect_ex(address), errno.ECONNREFUSED)
        client = self.fresh()
        client.setblocking(False)
        self.assertEqual(client.connect_ex(address), errno.EINPROGRESS)
        self.assertTrue(wait_for(client, POLLOUT) & POLLERR)
        self.assertEqual(client.getsockopt(SOL_SOCKET, socket.SO_ERROR), errno.ECONNREFUSED)

    def test_no_route(self):
        client = self.fresh()
        self.assertEqual(client.connect_ex(("255.255.255.255", 9)), errno.ENETUNREACH)

    def test_loopback(self):
        listener, client = self.listener(""), self.fresh()
        if LANE == "iwarp":
            self.skipTest("iWARP's listener leaves TCP no port")
        client.connect(("127.0.0.1", listener.getsockname()[1]))
        self.assert_talks(client, self.keep(listener.accept()[0]))

    @roce_only
    def test_falls_back_with_options_address_and_registration(self):
        listener = self.keep(plain_socket())
        listener.bind((HOST, 0))
        listener.listen()
        for blocking in True, False:
            client, poller = self.fresh(), self.keep(epoll())
            client.setsockopt(IPPROTO_TCP, socket.TCP_KEEPCNT, 5)
            client.bind((HOST, 0))
            bound = client.getsockname()
            client.setblocking(blocking)
            result = client.connect_ex(listener.getsockname())
            self.assertEqual(result, 0 if blocking else errno.EINPROGRESS)
            poller.register(client, EPOLLIN | EPOLLOUT | EPOLLET)
            self.assertEqual(poller.poll(PATIENCE), [(client.fileno(), EPOLLOUT)])
            server, address = listener.accept()
            self.keep(server).send(b"x")
            self.assertEqual(address, bound)
            eventually(lambda: poller.poll(1) == [(client.fileno(), EPOLLIN | EPOLLOUT)])
            self.assertEqual(client.recv(9), b"x")
            self.assertEqual(client.getsockopt(IPPROTO_TCP, socket.TCP_KEEPCNT), 5)
            self.assertEqual(os.get_blocking(client.fileno()), blocking)
            if LANE:
                self.assertEqual(info(client), ("kernel", "rdma_refused"))

        # A blocking read that starts during the dial ends up on TCP too.
        client = self.fresh()
        client.setblocking(False)
        client.connect_ex(listener.getsockname())
        client.setblocking(True)
        threading.Thread(target=lambda: self.keep(listener.accept()[0]).send(b"y")).start()
        self.assertEqual(client.recv(9), b"y")


class Listening(Case):
    def test_calls_on_a_listener(self):
        listener = self.listener()
        listener.listen(20)
        listener.setblocking(False)
        self.assertEqual(listener.getsockopt(SOL_SOCKET, socket.SO_ACCEPTCONN), 1)
        self.assertEqual(listener.getsockopt(SOL_SOCKET, socket.SO_REUSEADDR), 0)
        self.assertEqual(wait_for(listener, EVERYTHING, 0), 0)
        self.assert_fails(errno.EAGAIN, listener.accept)
        self.assert_fails(errno.ENOTCONN, listener.recv, 1)
        self.assert_fails(errno.EISCONN, listener.connect, (HOST, 9))
        self.assert_fails(errno.EADDRINUSE, self.fresh().bind, listener.getsockname())

    def test_listen_without_bind(self):
        listener, client = self.fresh(), self.fresh()
        listener.listen()
        client.connect((HOST, listener.getsockname()[1]))
        self.assert_talks(client, self.accept(listener))

    def test_data_and_close_before_accept(self):
        listener, client = self.listener(), self.fresh()
        client.connect(listener.getsockname())
        client.send(b"early")
        client.close()
        self.assertEqual(wait_for(listener, EVERYTHING), POLLIN)
        self.assertEqual(read_all(self.accept(listener)), b"early")

    def test_options_are_inherited_and_flags_are_not(self):
        listener = self.listener()
        listener.setsockopt(IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 100000))
        os.set_blocking(listener.fileno(), False)
        self.fresh().connect(listener.getsockname())
        wait_for(listener, POLLIN)
        server = self.accept(listener)
        self.assertTrue(os.get_blocking(server.fileno()))
        self.assertEqual(server.getsockopt(IPPROTO_TCP, socket.TCP_NODELAY), 1)
        self.assert_fails(errno.EAGAIN, server.recv, 1)

    def test_the_port_is_free_again_at_once(self):
        address, accepted = (HOST, 0), []
        for _ in range(3):
            with socket.create_server(address) as listener:
                address = listener.getsockname()
                self.fresh().connect(address)
                accepted.append(self.accept(listener))

    def test_closing_resets_what_was_not_accepted(self):
        listener, client = self.listener(), self.fresh()
        client.connect(listener.getsockname())
        wait_for(listener, POLLIN)
        listener.close()
        self.assert_fails(errno.ECONNRESET, client.recv, 1)

    def test_shutdown_ends_a_blocked_accept(self):
        listener = self.listener()
        threading.Timer(0.2, listener.shutdown, [socket.SHUT_RDWR]).start()
        self.assert_fails(errno.EINVAL, listener.accept)

    @roce_only
    def test_accepts_plain_tcp(self):
        listener, client = self.listener(), self.keep(plain_socket())
        client.connect(listener.getsockname())
        self.assertEqual(wait_for(listener, POLLIN), POLLIN)
        server, address = listener.accept()
        self.assertEqual(address, client.getsockname())
        self.assert_talks(client, self.keep(server))


class Talking(Case):
    def test_peek_and_counts(self):
        client, server = self.pair()
        self.assert_fails(errno.EAGAIN, server.recv, 1, MSG_DONTWAIT)
        client.sendmsg([b"ab", b"", b"cdef"])
        self.assertEqual(server.recv(6, MSG_PEEK | MSG_WAITALL), b"abcdef")
        self.assertEqual(queued(server), 6)
        self.assertEqual(server.recv_into(bytearray(2), 2, socket.MSG_TRUNC), 2)
        self.assertEqual(server.recvmsg(9), (b"cdef", [], 0, None))
        self.assertEqual(client.send(b""), 0)
        eventually(lambda: queued(client, termios.TIOCOUTQ) == 0)

    def test_low_water_mark(self):
        client, server = self.pair()
        server.setsockopt(SOL_SOCKET, socket.SO_RCVLOWAT, 4)
        client.send(b"ab")
        eventually(lambda: queued(server) == 2)
        self.assertEqual(wait_for(server, POLLIN, 0), 0)
        threading.Timer(0.2, client.send, [b"cd"]).start()
        self.assertEqual(wait_for(server, POLLIN), POLLIN)
        self.assertEqual(server.recv(9), b"abcd")

    def test_a_mark_beyond_the_first_window(self):
        client, server = self.pair()
        server.setsockopt(SOL_SOCKET, socket.SO_RCVLOWAT, 300_000)
        sender = threading.Thread(target=client.sendall, args=[bytes(400_000)])
        sender.start()
        self.assertEqual(wait_for(server, POLLIN), POLLIN)
        if LANE:
            self.assertGreaterEqual(queued(server), 300_000)
        self.assertEqual(len(server.recv(400_000, socket.MSG_WAITALL)), 400_000)
        sender.join()

    def test_a_peek_waits_for_more_than_is_left_of_the_window(self):
        client, server = self.pair()
        sender = threading.Thread(target=client.sendall, args=[bytes(210_000)])
        sender.start()
        self.assertEqual(len(server.recv(110_000, socket.MSG_WAITALL)), 110_000)
        self.assertEqual(len(server.recv(100_000, socket.MSG_WAITALL | socket.MSG_PEEK)), 100_000)
        sender.join()

    def test_both_ends_write_before_they_read(self):
        client, server = self.pair()
        sender = threading.Thread(target=client.sendall, args=[bytes(500_000)])
        sender.start()
        server.sendall(bytes(500_000))
        for end in server, client:
            self.assertEqual(len(end.recv(500_000, socket.MSG_WAITALL)), 500_000)
        sender.join()

    def test_tcp_info(self):
        client, _ = self.pair()
        state, segment = struct.unpack_from(
            "B15xI", client.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 104))
        self.assertEqual(state, 1)
        self.assertEqual(segment, client.getsockopt(IPPROTO_TCP, socket.TCP_MAXSEG))
        self.assertGreater(segment, 536)

    def test_half_close(self):
        client, server = self.pair()
        client.send(b"question")
        client.shutdown(socket.SHUT_WR)
        wait_for(server, POLLRDHUP)
        self.assertEqual(wait_for(server, EVERYTHING), EVERYTHING)
        self.assertEqual(read_all(server), b"question")
        server.send(b"answer")
        server.shutdown(socket.SHUT_WR)
        self.assertEqual(read_all(client), b"answer")
        self.assertEqual(wait_for(client, EVERYTHING), EVERYTHING | POLLHUP)
        self.assertEqual(client.recv(1), b"")
        self.assert_fails(errno.ENOTCONN, client.getpeername)

    def test_writing_after_shutdown(self):
        client, _ = self.pair()
        client.shutdown(socket.SHUT_WR)
        caught = []
        previous = signal.signal(signal.SIGPIPE, lambda *_: caught.append(1))
        self.addCleanup(signal.signal, signal.SIGPIPE, previous)
        self.assert_fails(errno.EPIPE, client.send, b"x", socket.MSG_NOSIGNAL)
        self.assertEqual(caught, [])
        self.assert_fails(errno.EPIPE, client.send, b"x")
        self.assertEqual(caught, [1])

    def test_shutting_down_reads_wakes_a_reader(self):
        client, _ = self.pair()
        threading.Timer(0.2, client.shutdown, [socket.SHUT_RD]).start()
        self.assertEqual(client.recv(1), b"")

    def test_writing_to_a_closed_peer(self):
        client, server = self.pair()
        server.close()
        self.assertEqual(client.recv(1), b"")
        self.assertEqual(wait_for(client, EVERYTHING), EVERYTHING)
        self.assertEqual(client.send(b"x"), 1)
        self.assertTrue(wait_for(client, 0) & POLLHUP)
        self.assert_fails(errno.EPIPE, client.send, b"x")
        self.assertEqual(client.recv(1), b"")

    def test_closing_with_unread_bytes_resets(self):
        client, server = self.pair()
        client.send(b"x")
        wait_for(server, POLLIN)
        server.close()
        self.assertEqual(wait_for(client, 0), POLLERR | POLLHUP)
        self.assert_fails(errno.ECONNRESET, client.recv, 1)
        self.assertEqual(client.recv(1), b"")

    def test_zero_linger_resets(self):
        client, server = self.pair()
        server.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        server.close()
        self.assert_fails(errno.ECONNRESET, client.recv, 1)

    def test_close_does_not_wait_yet_delivers(self):
        client, server = self.pair()
        sent = fill(client)
        client.close()
        self.assertEqual(len(read_all(server)), sent)

    def test_edges(self):
        client, server = self.pair()
        poller = self.keep(epoll())
        poller.register(server, EPOLLIN | EPOLLET)
        for _ in range(3):
            client.send(b"x")
            self.assertEqual(poller.poll(PATIENCE), [(server.fileno(), EPOLLIN)])
            self.assertEqual(poller.poll(0.1), [])
        client.close()
        self.assertEqual(poller.poll(PATIENCE), [(server.fileno(), EPOLLIN)])

    def test_a_signal_ends_waitall_with_what_it_has(self):
        client, server = self.pair()
        client.send(b"abc")
        wait_for(server, POLLIN)
        previous = signal.signal(signal.SIGALRM, lambda *_: None)
        self.addCleanup(signal.signal, signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        count = libc.recv(server.fileno(), bytes(9), 9, int(MSG_WAITALL))
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.assertEqual(count, 3)
        self.assert_talks(client, server)
