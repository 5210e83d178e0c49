"""Calls to an engine's OpenAI API."""

import asyncio
import os
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, ValidationError
from typer import BadParameter

from kvstore_cli.errors import CommandError
from kvstore_cli.output import printable

Reply = TypeVar("Reply", bound=BaseModel)

KEY_VARIABLE = "KVSTORE_ENDPOINT_KEY"
_LISTING_TIMEOUT_S = 10.0


class Model(BaseModel):
    id: str
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[Model]


class EngineError(Exception):
    pass


FAULTS = aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValidationError, EngineError


def api_root(text: str) -> str:
    """The URL that ends in /v1, whether or not it was written so."""
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if "@" in text:
        raise BadParameter(f"put the API key in {KEY_VARIABLE}, and not in the URL")
    if not valid or url.query or url.fragment:
        raise BadParameter(f"{text!r} is not an engine's URL, such as http://HOST:8000")
    root = url.geturl().rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return root.removesuffix("/v1") + "/v1"


async def list_models(url: str) -> list[Model]:
    return (await call(f"{url}/models", _Models, _LISTING_TIMEOUT_S)).data


async def call(url: str, kind: type[Reply], timeout_s: float, body: Any = None) -> Reply:
    """A POST, or without a body a GET."""
    try:
        async with (
            asyncio.timeout(timeout_s),
            await open_session() as session,
            session.request(
                "POST" if body else "GET", url, json=body, allow_redirects=False
            ) as reply,
        ):
            await require_success(reply)
            return kind.model_validate_json(await reply.read())
    except (TimeoutError, *FAULTS) as error:
        failure = "the request failed" if body else "no engine answers"
        raise CommandError(f"{failure} at {url}: {cause_of(error)}") from None


def _key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key.isprintable():
        raise CommandError(f"{KEY_VARIABLE} must be one line of text")
    return key


async def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {_key()}"} if _key() else {},
        # No cap on connections, or a slow engine would hold back the requests that test it. And
        # none is reused, since an engine may close an idle one just as a request goes out.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
    )


async def require_success(reply: aiohttp.ClientResponse) -> None:
    if reply.status in (401, 403):
        raise EngineError(f"status {reply.status}; put the engine's API key in {KEY_VARIABLE}")
    if reply.status != 200:
        raise EngineError(f"status {reply.status} {await reply.text(errors='replace')}")


def cause_of(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "the reply is not in the OpenAI format"
    cause = str(error) or "it timed out"
    return printable(cause.replace(_key(), "[key]") if _key() else cause)[:200]
