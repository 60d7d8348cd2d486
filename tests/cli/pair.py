"""A program for the tools to look at. It holds both ends of its connections.

Each argument is a step. "wait" prints what it has sent, as JSON, and waits for a line of input.
"""

import ctypes
import json
import os
import socket
import struct
import sys
import time

SOL_RSPRELOAD, INFO, RETURN = 0x10001, 1, 2

listener = socket.create_server(("127.0.0.1", 0))
pairs = []
sent = 0
kept = []


def connect():
    client = socket.create_connection(listener.getsockname())
    pairs.append((client, listener.accept()[0]))
    for end in pairs[-1]:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def exchange(pair, size=1000):
    global sent
    for sender, receiver in (pair, pair[::-1]):
        sender.sendall(bytes(size))
        receiver.recv(size, socket.MSG_WAITALL)
    sent += size


def on_lane(pair):
    return all(b"kernel" not in end.getsockopt(SOL_RSPRELOAD, INFO, 16) for end in pair)


def promote():
    deadline = time.monotonic() + 90
    while waiting := [pair for pair in pairs if not on_lane(pair)]:
        assert time.monotonic() < deadline, "not promoted"
        for pair in waiting:
            exchange(pair)
    for _ in range(100):
        exchange(pairs[0])


def keep_busy():
    print(flush=True)
    while True:
        exchange(pairs[0])
        time.sleep(0.002)


def fake_board(version, record):
    """Something that only looks like the library's board."""
    fd = os.memfd_create("rspreload-board")
    header = struct.pack("QI", 0x6472616f62737221, version)
    inode = struct.pack("Q", os.fstat(pairs[0][0].fileno()).st_ino)
    os.write(fd, header.ljust(1280, b"\0") + (inode + record).ljust(128, b"\0") + b"odd")
    os.ftruncate(fd, 1 << 40)


for step in sys.argv[1:]:
    verb, _, value = step.partition("=")
    if verb == "connect":
        for _ in range(int(value or 1)):
            connect()
    elif verb == "exchange":
        for _ in range(int(value or 1)):
            exchange(pairs[0])
    elif verb == "promote":
        promote()
    elif verb == "close":
        for end in pairs.pop():
            end.close()
    elif verb == "stdio":
        os.dup2(pairs[0][0].fileno(), 0)
        exchange(pairs[0])
    elif verb == "udp":
        kept.append(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        kept[-1].bind(("127.0.0.1", 0))
    elif verb == "name":
        ctypes.CDLL(None).prctl(15, bytes.fromhex(value))
    elif verb == "board":
        version, _, record = value.partition(",")
        fake_board(int(version), bytes.fromhex(record))
    elif verb == "reuse-stderr":
        os.close(2)
        assert os.open(value, os.O_WRONLY | os.O_CREAT) == 2
    elif verb == "busy":
        keep_busy()
    else:
        assert verb == "wait", step
        print(json.dumps({"sent": sent, "port": listener.getsockname()[1]}), flush=True)
        time.sleep(300) if value == "forever" else sys.stdin.readline()
