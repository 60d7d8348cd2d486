"""An echo server, or a client that checks every byte, for tests that steer both ends.

Each argument, and then each line of input, is a call of a function below. Its result is printed as
a line of JSON.
"""

import ctypes
import itertools
import json
import os
import random
import select
import socket
import struct
import sys
import threading
import time

PATTERN = random.Random(1).randbytes(1_000_003) * 2
connections = []
moved = {}
pumps = []
stopping = threading.Event()
threading.excepthook = lambda failure: (print(failure, file=sys.stderr), os._exit(1))


def background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def echo(end, style):
    if style == "fork" and os.fork() != 0:
        return end.close()
    if style == "stdio" and os.fork() == 0:
        os.dup2(end.fileno(), 0)
        os.dup2(0, 1)
        os.execve("/bin/cat", ["cat"], {})
    if style == "stdio":
        return end.close()
    if style == "option":
        end.setsockopt(socket.SOL_SOCKET, 47, 1 << 30)  # SO_MAX_PACING_RATE
    waiter = select.epoll()
    if style == "epoll":
        waiter.register(end, select.EPOLLIN)
    while (style != "epoll" or waiter.poll()) and (data := end.recv(1 << 16)):
        end.sendall(data)
    end.close()
    if style == "fork":
        os._exit(0)


def serve(style="block", host="127.0.0.1", port=0):
    listener = socket.create_server((host, port), family=family(host), dualstack_ipv6=":" in host)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def accept():
        while True:
            end = listener.accept()[0]
            echo(end, style) if style in ("fork", "stdio") else background(echo, end, style)
    background(accept)
    return listener.getsockname()[1]


def serve_datagrams(host, port):
    end = socket.socket(family(host), socket.SOCK_DGRAM)
    end.bind((host, port))

    def answer():
        while True:
            end.sendto(*end.recvfrom(2000))
    background(answer)


def connect(port, host="127.0.0.1", kind=socket.SOCK_STREAM, source=None):
    end = socket.socket(family(host), kind)
    if source:
        end.bind(source)
    end.connect((host, port))
    if kind == socket.SOCK_STREAM:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connections.append(end)
    moved[end] = [0, 0]


def send(size, index=-1):
    end = connections[index]
    at = moved[end][0] % (len(PATTERN) // 2)
    end.sendall(PATTERN[at:at + size])
    moved[end][0] += size


def receive(size, index=-1):
    end = connections[index]
    at = moved[end][1] % (len(PATTERN) // 2)
    assert end.recv(size, socket.MSG_WAITALL) == PATTERN[at:at + size], moved[end]
    moved[end][1] += size


def exchange(rounds=1, size=1000, index=-1):
    for _ in range(rounds):
        send(size, index)
        receive(size, index)


def pump(largest=200_000, depth=8, pause=0.002):
    """Keeps bytes in flight in both directions, until stop()."""
    index = len(connections) - 1
    room, sent = threading.Semaphore(depth), threading.Semaphore(0)
    sizes = []

    def write():
        while room.acquire() and not stopping.wait(pause):
            sizes.append(random.randint(1, largest))
            sent.release()
            send(sizes[-1], index)
        sizes.append(0)
        sent.release()

    def read():
        for turn in itertools.count():
            if sent.acquire() and sizes[turn] == 0:
                return
            receive(sizes[turn], index)
            room.release()
    pumps.extend([background(write), background(read)])


def stop():
    stopping.set()
    while pumps:
        pumps.pop().join()
    stopping.clear()


def info(index=-1):
    """The library's account of a connection, the kernel's, and our own."""
    end = connections[index]
    names = "send_path receive_path lane_sent lane_received reason explanation pauses peer_reason"
    values = struct.unpack("8s8sQQ32s160sQ32s", end.getsockopt(0x10001, 1, 264))
    result = {name: value.rstrip(b"\0").decode() if isinstance(value, bytes) else value
              for name, value in zip(names.split(), values)}
    if end.type == socket.SOCK_STREAM:
        tcp = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        result["tcp_received"] = struct.unpack_from("Q", tcp, 128)[0]
    return result | {"sent": moved[end][0], "received": moved[end][1]}


def until(index=-1, **wanted):
    """Exchanges bytes, unless a pump does, until info() has these values."""
    deadline = time.monotonic() + 90
    while not wanted.items() <= (state := info(index)).items():
        assert time.monotonic() < deadline, state
        if not pumps:
            exchange(10, index=index)
        time.sleep(0.01)
    return state


def promote(path="shm", index=-1):
    return until(index, send_path=path, receive_path=path)


def close():
    connections.pop().close()


def leave_from_a_thread(name):
    def leave():
        libc = ctypes.CDLL(None)
        libc.prctl(15, name.encode())
        libc.exit(0)
    background(leave).join()


for line in itertools.chain(sys.argv[1:], sys.stdin):
    try:
        print(json.dumps(eval(line)), flush=True)
    except OSError as error:
        print(json.dumps(type(error).__name__), flush=True)
