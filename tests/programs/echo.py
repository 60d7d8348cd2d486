"""asyncio: echo.py serve|FILE ADDRESS PORT. The client checks an echo of FILE."""

import asyncio
import sys

PIECE = 1 << 18


async def echo(reader, writer):
    while piece := await reader.read(PIECE):
        writer.write(piece)
        await writer.drain()
    writer.close()


async def send(writer, path):
    with open(path, "rb") as file:
        while piece := file.read(PIECE):
            writer.write(piece)
            await writer.drain()
    writer.write_eof()


async def main(job, address, port):
    if job == "serve":
        await (await asyncio.start_server(echo, address, port, limit=PIECE)).serve_forever()
    reader, writer = await asyncio.open_connection(address, port, limit=PIECE)
    sender = asyncio.create_task(send(writer, job))
    with open(job, "rb") as file:
        while piece := await reader.read(PIECE):
            assert piece == file.read(len(piece)), "wrong bytes"
        assert not file.read(1), "a short echo"
    await sender


asyncio.run(main(*sys.argv[1:]))
