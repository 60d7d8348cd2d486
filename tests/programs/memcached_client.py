"""memcached_client.py FILE ADDRESS PORT: stores FILE in pieces, and checks each as it returns."""

import socket
import sys

path, address, port = sys.argv[1:]
connections = [socket.create_connection((address, port)).makefile("rwb") for _ in range(2)]
with open(path, "rb") as file:
    for number, value in enumerate(iter(lambda: file.read(1 << 16), b"")):
        setter, getter = connections[number % 2], connections[1 - number % 2]
        key = b"key%d" % (number % 100)
        setter.write(b"set %s 0 0 %d\r\n%s\r\n" % (key, len(value), value))
        setter.flush()
        assert setter.readline() == b"STORED\r\n"
        getter.write(b"get %s\r\n" % key)
        getter.flush()
        reply = b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)
        assert getter.read(len(reply)) == reply
