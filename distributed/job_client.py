"""A client of Ray's Jobs REST API.

Ray's own client lets RAY_ADDRESS overrule the address that it is given, and has no timeouts.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from gigamil.data.errors import InputError

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
CONNECT_SECONDS, ANSWER_SECONDS, RETRY_SECONDS = 10, 60, 2
QUIET_SECONDS = 120
"""A log stream that says nothing for so long may be dead, and is opened anew."""
PATIENCE_SECONDS = 600
"""For a server that has stopped answering."""


class JobLost(Exception):
    """How the job ended cannot be known; the argument says why."""


@dataclass(frozen=True)
class Ending:
    status: str
    exit_code: int | None
    message: str


class JobClient:
    def __init__(self, address: str) -> None:
        self.address = _http_url(address)
        self._token = _token()

    def submit(self, job: str, entrypoint: str, title: str) -> None:
        request = {"submission_id": job, "entrypoint": entrypoint, "metadata": {"job_name": title}}
        asyncio.run(self._submit(request))

    def follow(self, job: str, show: Callable[[str], None], warn: Callable[[str], None]) -> Ending:
        """Shows each part of the log once, however often the connection drops."""
        return asyncio.run(self._follow(job, _Log(show), warn))

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            f"{self.address}/api/",
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=aiohttp.ClientTimeout(ANSWER_SECONDS, sock_connect=CONNECT_SECONDS),
        )

    async def _submit(self, request: dict[str, Any]) -> None:
        async with self._session() as session:
            try:
                await _ask(session, "version", "ray_version")
            except (aiohttp.ClientError, TimeoutError) as error:
                raise InputError(f"--address {self.address}: {self._explain(error)}") from None
            try:
                await _ask(session, "jobs/", "submission_id", request)
            except (aiohttp.ClientError, TimeoutError) as error:
                raise JobLost(f"the server did not confirm it ({_cause(error)})") from None

    async def _follow(self, job: str, log: "_Log", warn: Callable[[str], None]) -> Ending:
        silent_since = None
        async with self._session() as session:
            while True:
                with suppress(aiohttp.ClientError, TimeoutError):
                    await _stream(session, job, log)
                try:
                    info = await _ask(session, f"jobs/{job}", "status")
                except (aiohttp.ClientError, TimeoutError) as error:
                    if _status(error) in (401, 403, 404):
                        raise JobLost("the server no longer knows it or the token") from None
                    if silent_since is None:
                        silent_since = time.monotonic()
                        warn(f"lost {self.address}; trying for {PATIENCE_SECONDS // 60} minutes")
                    if time.monotonic() - silent_since > PATIENCE_SECONDS:
                        raise JobLost(f"the server is gone ({_cause(error)})") from None
                else:
                    silent_since = None
                    # A stream can end before the last lines, and some proxies pass none at all.
                    with suppress(aiohttp.ClientError, TimeoutError):
                        log.add(0, (await _ask(session, f"jobs/{job}/logs", "logs"))["logs"])
                    if info["status"] in ENDED:
                        message = (info.get("message") or "").partition("\n")[0]
                        return Ending(info["status"], info.get("driver_exit_code"), message)
                await asyncio.sleep(RETRY_SECONDS)

    def _explain(self, error: Exception) -> str:
        status = _status(error)
        if status == 401 and self._token:
            return "the server takes no token, or not this one; if none, set RAY_AUTH_MODE=disabled"
        if status in (401, 403):
            wrong = "the token is wrong" if self._token else "the server wants a token"
            return f"{wrong}; set RAY_AUTH_TOKEN to the cluster's"
        return (
            f"no Ray job server answers there ({_cause(error)}); "
            "give the head's port 8265, or start `kubectl port-forward` to it"
        )


class _Log:
    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._shown = show, 0

    def add(self, start: int, text: str) -> None:
        if new := text[self._shown - start :]:
            self._show(new)
            self._shown += len(new)


async def _stream(session: aiohttp.ClientSession, job: str, log: _Log) -> None:
    """Every stream starts at the log's first character."""
    timeout = aiohttp.ClientWSTimeout(ws_receive=QUIET_SECONDS, ws_close=1)
    async with session.ws_connect(f"jobs/{job}/logs/tail", timeout=timeout) as stream:
        start = 0
        async for message in stream:
            if message.type != aiohttp.WSMsgType.TEXT:
                return
            log.add(start, message.data)
            start += len(message.data)


async def _ask(
    session: aiohttp.ClientSession, path: str, expected: str, post: dict[str, Any] | None = None
) -> dict[str, Any]:
    async with session.request("POST" if post else "GET", path, json=post) as response:
        response.raise_for_status()
        with suppress(ValueError):
            answer = await response.json(content_type=None)
            if isinstance(answer, dict) and expected in answer:
                return answer
    raise aiohttp.ClientError("the answer is not Ray's")


def _status(error: Exception) -> int | None:
    """Of HTTP. aiohttp also makes up a 400 for an answer in another protocol."""
    return error.status if isinstance(error, aiohttp.ClientResponseError) else None


def _cause(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return str(error).partition("\n")[0] or "timed out"


def _http_url(address: str) -> str:
    if set(address) & set("@?#"):
        raise InputError(
            "--address: give only scheme, host and port; put a token in RAY_AUTH_TOKEN"
        )
    with suppress(ValueError):
        url = urlsplit(address if "://" in address else f"http://{address}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url.geturl().rstrip("/")
    raise InputError(f"--address {address}: give the job server's URL, as http://127.0.0.1:8265")


def _token() -> str:
    """From where Ray's own commands take it."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return ""
    source, token = "RAY_AUTH_TOKEN", os.environ.get("RAY_AUTH_TOKEN", "").strip()
    if not token:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        source = named or str(Path.home() / ".ray" / "auth_token")
        try:
            token = Path(source).read_text(errors="replace").strip()
        except OSError as error:
            if named:
                raise InputError(f"RAY_AUTH_TOKEN_PATH: {error.strerror}; name a file") from None
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{source}: not a token; copy the cluster's again, as one line of text")
    return token
