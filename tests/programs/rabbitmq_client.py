"""rabbitmq_client.py FILE ADDRESS PORT: publishes FILE in pieces, and checks each as it returns."""

import sys

import pika

path, address, port = sys.argv[1:]
channel = pika.BlockingConnection(pika.ConnectionParameters(address, int(port))).channel()
channel.queue_declare("pieces")
deliveries = channel.consume("pieces", auto_ack=True)
with open(path, "rb") as file:
    while piece := file.read(1 << 16):
        channel.basic_publish("", "pieces", piece)
        if next(deliveries)[2] != piece:
            sys.exit(f"wrong bytes before offset {file.tell()}")
