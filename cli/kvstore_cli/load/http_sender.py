"""Sends one engine its requests, through the OpenAI completions API, and times the streams."""

import asyncio
import json
import math
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import aiohttp
from pydantic import BaseModel

from kvstore_cli.endpoints import FAULTS, EngineError, cause_of, open_session, require_success
from kvstore_cli.load.records import GAVE_UP, Sample
from kvstore_cli.load.sender import RequestSender
from kvstore_cli.load.users import Request, Workload

_OPENING_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class RequestTemplate:
    """What one side's requests have in common."""

    workload: Workload
    seed: int  # of the prompts, so that no other side or run has them
    fields: dict[str, Any] = field(default_factory=dict)


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Chunk(BaseModel):
    choices: list[Any] = []
    usage: _Usage | None = None
    error: Any = None


class HttpSender(RequestSender):
    def __init__(self, template: RequestTemplate) -> None:
        super().__init__()
        self._template = template
        self._session = asyncio.run_coroutine_threadsafe(open_session(), self.loop).result()

    def set_url(self, url: str) -> None:
        self._url = url

    async def serve(self, request: Request) -> None:
        workload = self._template.workload
        prompt = workload.prompt(request, self._template.seed).tolist()
        body = self._template.fields | {
            "prompt": prompt,
            "max_tokens": 1 if request.opening else workload.reply_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        payload = aiohttp.JsonPayload(body)
        sample = Sample(request.due, math.inf, len(prompt), delay_s=monotonic() - request.due)
        give_up_s = _OPENING_TIMEOUT_S if request.opening else workload.give_up_s
        try:
            sample = await self._stream(payload, sample, give_up_s)
        except TimeoutError:
            sample = sample._replace(failure=GAVE_UP)
        except FAULTS as error:
            sample = sample._replace(failure=cause_of(error))
        self.log.samples.append(sample)

    async def _stream(self, body: aiohttp.Payload, sample: Sample, give_up_s: float) -> Sample:
        first, chunks, usage = math.inf, 0, None
        async with (
            asyncio.timeout_at(sample.due + give_up_s) as timeout,
            self._session.post(
                f"{self._url}/completions", data=body, allow_redirects=False
            ) as reply,
        ):
            await require_success(reply)
            async for line in reply.content:
                name, _, data = line.partition(b":")
                if name != b"data":
                    continue
                if data.strip() == b"[DONE]":
                    break
                chunk = _Chunk.model_validate_json(data)
                if chunk.error:
                    raise EngineError(json.dumps(chunk.error))
                usage = chunk.usage or usage
                if chunk.choices:
                    first, chunks = min(first, monotonic()), chunks + 1
                    timeout.reschedule(monotonic() + give_up_s)
            else:
                raise EngineError("the stream ended early")
        if not chunks:
            raise EngineError("the reply had no tokens")
        details = usage.prompt_tokens_details if usage else None
        return sample._replace(
            first_token_s=first - sample.due,
            reused_tokens=details.cached_tokens if details else None,
            reply_tokens=usage.completion_tokens if usage else chunks,
            total_s=monotonic() - sample.due,
        )
