"""JSON over HTTP, to the coordinator and to other proxies."""

import asyncio
import importlib

import msgspec
lazy import aiohttp

from fleetmeter_transport.tls import client_context

# Shorter than any server's, so that a request never goes out on a connection that is being closed.
KEEP_ALIVE_S = 4


class NoAnswer(Exception):
    """`status` is None if the other side could not be reached at all."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class JsonClient:
    def __init__(self, ca_file: str | None) -> None:
        self.ca_file = ca_file
        self._tls = client_context(ca_file) if ca_file else None
        self._session: aiohttp.ClientSession | None = None

    async def post[Reply](
        self, url: str, token: str, message: object, reply: type[Reply], *, timeout_s: float
    ) -> Reply:
        session = self._session or await self._open()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            async with (
                asyncio.timeout(timeout_s),
                session.post(
                    url, data=msgspec.json.encode(message), headers=headers, allow_redirects=False
                ) as response,
            ):
                body = await response.read()
            if response.status != 200:
                raise NoAnswer(
                    f"it answered {response.status}: {body[:300].decode(errors='replace')!r}", response.status
                )
            return msgspec.json.decode(body, type=reply)
        except TimeoutError:
            raise NoAnswer(f"no answer within {timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NoAnswer(str(error) or type(error).__name__) from None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _open(self) -> aiohttp.ClientSession:
        # The import takes a fifth of a second. A proxy on its own never pays it, and no call in flight waits for it.
        await asyncio.to_thread(importlib.import_module, "aiohttp")
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=self._tls or True),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
            )
        return self._session
