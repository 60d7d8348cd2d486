"""gRPC's C core: echo_grpc.py serve|FILE ADDRESS PORT. The client checks an echo of FILE."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

job, address, port = sys.argv[1:]
if job == "serve":
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server = grpc.server(ThreadPoolExecutor(2),
                         [grpc.method_handlers_generic_handler("test", methods)])
    server.add_insecure_port(f"{address}:{port}")
    server.start()
    server.wait_for_termination()
else:
    channel = grpc.insecure_channel(f"{address}:{port}", [("grpc.enable_http_proxy", 0)])
    echo = channel.unary_unary("/test/Echo")
    with open(job, "rb") as file:
        while piece := file.read(1 << 16):
            if echo(piece) != piece:
                sys.exit(f"wrong bytes before offset {file.tell()}")
