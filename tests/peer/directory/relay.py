"""A TCP relay in front of a server, which counts round trips and can lose replies."""

import asyncio
import contextlib


class Relay:
    def __init__(self, port):
        self.port = port
        self._pumps = set()
        self.round_trips = 0
        self.lose_replies = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._pumps:
            writer.close()
        await asyncio.sleep(0.01)

    async def _relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        self._pumps |= {to_client, to_server}
        asked = b""

        async def pump(reader, writer):
            nonlocal asked
            with contextlib.suppress(ConnectionError), contextlib.closing(writer):
                while data := await reader.read(1 << 20):
                    if reader is from_client:
                        asked += data
                    else:
                        script, asked = b"EVAL" in asked, b""
                        self.round_trips += script
                        if script and self.lose_replies:
                            return
                    writer.write(data)

        await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))
