"""One end of connections whose every byte says which network it came from.

usage: peer.py server|client JSON. Prints a JSON list that describes each connection.
"""

import json
import socket
import struct
import sys
import threading
import time

RSPRELOAD_SOL, RSPRELOAD_INFO = 0x10001, 1
TCP_SAVE_SYN, TCP_SAVED_SYN = 27, 28
SIZE = 64

role, job = sys.argv[1], json.loads(sys.argv[2])
family = socket.AF_INET6 if ":" in job["host"] else socket.AF_INET
reports = []


def message(number):
    return f"{job['tag']} {number}".encode().ljust(SIZE)


def state(connection):
    info = connection.getsockopt(RSPRELOAD_SOL, RSPRELOAD_INFO, 512)
    path, reason = (info[at:].split(b"\0")[0].decode() for at in (0, 32))
    tcp_info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
    return {"path": path, "reason": reason, "by_tcp": struct.unpack_from("Q", tcp_info, 128)[0]}


def is_settled(connection):
    return state(connection)["reason"] not in ("below_threshold", "searching", "switching")


def outcome(connection):
    """Its state between searches, since each doubling of the traffic starts another."""
    while (now := state(connection))["reason"] == "searching" and not job["lane"]:
        time.sleep(0.01)
    return now


def exchange(connection, number, marker=b""):
    connection.sendall(marker + message(number)[len(marker):])
    answer = connection.recv(SIZE, socket.MSG_WAITALL)
    assert answer == message(number), (answer, message(number))


def client(index):
    connection = socket.socket(family)
    if "ports" in job:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        connection.bind(("", job["ports"][index]))
    while time.monotonic() < job.get("at", 0) + index / 100:
        pass
    connection.connect((job["host"], job["port"]))
    number = 0
    # It goes on until it has a lane, if it is to get one, or else until its first search is over.
    deadline = time.monotonic() + job.get("seconds", 60)
    while time.monotonic() < deadline:
        exchange(connection, number := number + 1)
        if state(connection)["path"] == "shm" or (not job["lane"] and is_settled(connection)):
            break
        time.sleep(0.001 if number < 70 or job["lane"] else 0.1)
    for _ in range(20):
        exchange(connection, number := number + 1)
    before = outcome(connection)
    for _ in range(20):
        exchange(connection, number := number + 1)
    exchange(connection, number + 1, b"!")
    after = state(connection)
    reports.append({**before, "by_tcp": after["by_tcp"] - before["by_tcp"]})
    connection.close()


def serve(connection):
    number = 0
    report = {}
    while request := connection.recv(SIZE, socket.MSG_WAITALL):
        number += 1
        assert request[1:] == message(number)[1:], (request, message(number))
        if request.startswith(b"!"):
            report = outcome(connection)
            report["saves"] = connection.getsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN)
            report["syns"] = [len(connection.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, 256))
                              for _ in range(2)]
        connection.sendall(message(number))
    reports.append(report)


def start(target, argument):
    thread = threading.Thread(target=target, args=[argument])
    thread.start()
    return thread


count = len(job.get("ports", [0]))
if role == "server":
    listener = socket.create_server((job["host"], job["port"]), family=family,
                                    dualstack_ipv6=job["host"] == "::")
    if job.get("saves_syn"):
        listener.setsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN, 1)
    print(flush=True)
    threads = [start(serve, listener.accept()[0]) for _ in range(count)]
else:
    threads = [start(client, index) for index in range(count)]
for thread in threads:
    thread.join()
assert len(reports) == count
print(json.dumps(reports))
