"""AF_IB, SOL_RDMA and the r* calls, which the kernel does not have."""

import ctypes
import errno
import mmap
import os
import select
import socket
import struct
from ctypes import byref, c_int, c_long, c_size_t, c_void_p

from native_support import (HOST, HOST6, RDMA_INLINE, RDMA_IOMAPSIZE, RDMA_ROUTE,
                            RDMA_RQSIZE, RDMA_SQSIZE, SOL_RDMA, Case, checked, eventually, libc,
                            roce_only, wait_for)

AF_IB = 27
STREAM_SERVICES = 0x01060000
ALL_BITS = 2**64 - 1
ANY_PORT = ALL_BITS - 0xFFFF

libc.riomap.restype = libc.riowrite.restype = c_long
libc.riomap.argtypes = c_int, c_void_p, c_size_t, c_int, c_int, c_long
libc.riounmap.argtypes = c_int, c_void_p, c_size_t
libc.riowrite.argtypes = c_int, c_void_p, c_size_t, c_long, c_int


def ib_address(gid, port, mask=ALL_BITS, services=STREAM_SERVICES):
    return struct.pack("=H", AF_IB) + struct.pack(
        "!HI16sQQQ", 0xFFFF, 0, socket.inet_pton(socket.AF_INET6, gid), services + port, mask, 0)


def name(function, sock, room=128):
    """The result of getsockname, getpeername or accept, and the address that it gives."""
    buffer, length = ctypes.create_string_buffer(128), c_int(room)
    result = checked(function(sock.fileno(), buffer, byref(length)))
    return result, buffer.raw[:length.value]


def port_of(address):
    return struct.unpack_from("!H", address, 30)[0]


def call(function, sock, address):
    checked(function(sock.fileno(), address, len(address)))


@roce_only
class InfinibandAddresses(Case):
    def test_gids_reach_each_other(self):
        for bound, gid in ("::ffff:" + HOST,) * 2, (HOST6, HOST6), ("::", "::ffff:" + HOST):
            listener, client = self.fresh(AF_IB), self.fresh(AF_IB)
            call(libc.bind, listener, ib_address(bound, 99, ANY_PORT))
            local = name(libc.getsockname, listener)[1]
            port = port_of(local)
            self.assertNotIn(port, (0, 99))
            self.assertEqual(local, ib_address(bound, port))
            listener.listen()
            call(libc.connect, client, ib_address(gid, port))
            descriptor, peer = name(libc.accept, listener)
            server = self.keep(socket.socket(AF_IB, socket.SOCK_STREAM, 0, descriptor))
            self.assertEqual(peer, ib_address(gid, port_of(peer)))
            self.assertEqual(name(libc.getsockname, client)[1], peer)
            self.assertEqual(name(libc.getpeername, client)[1], ib_address(gid, port))
            self.assertEqual(name(libc.getpeername, server, 8)[1], peer[:8] + bytes(40))
            self.assertEqual(server.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN), AF_IB)
            self.assert_on_lane(client)
            self.assert_talks(client, server)

    def test_errors(self):
        sock, other = self.fresh(AF_IB), self.fresh(AF_IB)
        address = ib_address(HOST6, 7600)
        self.assert_fails(errno.EINVAL, call, libc.bind, sock, address[:28])
        self.assert_fails(errno.EINVAL, call, libc.bind, sock, ib_address(HOST6, 1, services=0))
        self.assert_fails(errno.EAFNOSUPPORT, call, libc.connect, sock, b"\2\0" + bytes(14))
        self.assert_fails(errno.ECONNREFUSED, call, libc.connect, sock, address)
        call(libc.bind, sock, address)
        self.assert_fails(errno.EINVAL, call, libc.bind, sock, address)
        self.assert_fails(errno.EADDRINUSE, call, libc.bind, other, address)
        self.assert_fails(errno.ENOTCONN, name, libc.getpeername, sock)
        self.assertRaises(OSError, socket.socket, AF_IB, socket.SOCK_DGRAM)


class RdmaOptions(Case):
    def test_sizes_pass_to_connections_and_are_then_fixed(self):
        listener, client = self.listener(), self.fresh()
        for sock in listener, client:
            for option, value in (RDMA_SQSIZE, 1), (RDMA_RQSIZE, 100), (RDMA_IOMAPSIZE, 300):
                sock.setsockopt(SOL_RDMA, option, value)
        client.connect(listener.getsockname())
        server = self.accept(listener)
        for sock in client, server:
            granted = [sock.getsockopt(SOL_RDMA, option)
                       for option in (RDMA_SQSIZE, RDMA_RQSIZE, RDMA_IOMAPSIZE)]
            self.assertEqual(granted, [16, 100, 256])
            self.assert_fails(errno.EINVAL, sock.setsockopt, SOL_RDMA, RDMA_INLINE, 0)
        self.assert_talks(client, server)

    @roce_only
    def test_the_route_can_be_read(self):
        client, _ = self.pair()
        self.assert_fails(errno.EINVAL, client.getsockopt, SOL_RDMA, RDMA_ROUTE, 71)
        flags, destination = struct.unpack("I12x16s40x",
                                           client.getsockopt(SOL_RDMA, RDMA_ROUTE, 200))
        self.assertEqual(flags, 0x2B)
        self.assertEqual(socket.inet_ntop(socket.AF_INET6, destination), "::ffff:" + HOST)


class DirectPlacement(Case):
    def setUp(self):
        listener = self.listener()
        self.writer = self.keep(socket.socket(
            fileno=checked(libc.rsocket(socket.AF_INET, socket.SOCK_STREAM, 0))))
        self.writer.setsockopt(SOL_RDMA, RDMA_IOMAPSIZE, 2)
        self.writer.setsockopt(SOL_RDMA, RDMA_RQSIZE, 32)
        self.writer.connect(listener.getsockname())
        self.target = self.accept(listener)

    def map(self, buffer, offset, sock=None, protection=mmap.PROT_WRITE):
        descriptor = (sock or self.target).fileno()
        return checked(libc.riomap(descriptor, buffer, len(buffer), protection, 0, offset))

    def unmap(self, buffer):
        checked(libc.riounmap(self.target.fileno(), buffer, len(buffer)))

    def write(self, data, offset):
        return checked(libc.riowrite(self.writer.fileno(), data, len(data), offset, 0))

    def test_writes_span_mappings_and_stop_at_a_gap(self):
        first, second = ctypes.create_string_buffer(4), ctypes.create_string_buffer(4)
        self.assertEqual((self.map(first, 100), self.map(second, 104)), (100, 104))
        self.assert_fails(errno.ENOMEM, self.map, first, 200)
        self.assert_talks(self.target, self.writer)
        self.assertEqual(self.write(b"abcdefghij", 101), 7)
        self.assertEqual(self.write(b"x", 108), 0)
        self.assert_talks(self.writer, self.target)
        self.assertEqual(first.raw + second.raw, b"\0abcdefg")
        self.assert_fails(errno.EINVAL, self.map, first, 0, None, mmap.PROT_EXEC)

    def test_a_mapped_source_is_reusable_on_return(self):
        data = os.urandom(2_000_000)
        source, sink = (ctypes.create_string_buffer(len(data)) for _ in range(2))
        offset = self.map(sink, -1)
        self.assertEqual(offset, ctypes.addressof(sink))
        self.map(source, -1, self.writer, 0)
        self.assert_talks(self.target, self.writer)
        source.raw = data
        self.assertEqual(self.write(source, offset), len(data))
        ctypes.memset(source, 0, len(data))
        self.assert_talks(self.writer, self.target)
        self.assertTrue(sink.raw == data)

    def test_mapping_leaks_no_credits(self):
        buffer = ctypes.create_string_buffer(1)
        for turn in range(80):
            self.map(buffer, turn)
            self.target.send(b".")
            self.writer.recv(1)
            self.assertEqual(self.write(bytes([turn + 1]), turn), 1)
            eventually(lambda: buffer.raw[0] == turn + 1)
            self.unmap(buffer)
        self.assert_fails(errno.EINVAL, self.unmap, buffer)


class Calls(Case):
    def test_refusals(self):
        for arguments in (socket.AF_UNIX, socket.SOCK_STREAM, 0), (socket.AF_INET, 3, 0):
            self.assert_fails(errno.ENOTSUP, lambda: checked(libc.rsocket(*arguments)))
        self.assert_fails(errno.EBADF, lambda: checked(libc.rclose(-1)))
        self.assert_fails(errno.EBADF, lambda: checked(libc.riowrite(-1, b"x", 1, 0, 0)))

    def test_vectors_flags_and_waiting(self):
        client, server = self.pair()
        checked(libc.rfcntl(server.fileno(), 4, os.O_NONBLOCK))  # F_SETFL
        self.assertFalse(os.get_blocking(server.fileno()))
        for flags in 1, os.O_NONBLOCK:
            libc.rclose(checked(libc.repoll_create(flags)))
        poller = checked(libc.repoll_create(0))
        self.addCleanup(libc.rclose, poller)
        event = ctypes.create_string_buffer(struct.pack("I", select.EPOLLIN), 16)
        checked(libc.repoll_ctl(poller, 1, server.fileno(), event))
        self.assertEqual(libc.repoll_wait(poller, event, 1, 0), 0)
        self.assertEqual(libc.rwrite(client.fileno(), b"abcd", 4), 4)
        wait_for(server, select.POLLIN)
        self.assertEqual(libc.repoll_wait(poller, event, 1, -1), 1)
        parts = [ctypes.create_string_buffer(2) for _ in range(2)]
        vectors = b"".join(struct.pack("PN", ctypes.addressof(part), 2) for part in parts)
        self.assertEqual(libc.rreadv(server.fileno(), vectors, 2), 4)
        self.assertEqual([part.raw for part in parts], [b"ab", b"cd"])
