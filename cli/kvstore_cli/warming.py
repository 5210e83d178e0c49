"""Sends a text through an engine, so that it saves the blocks and tells their keys."""

import asyncio
from dataclasses import dataclass
from enum import StrEnum
from itertools import takewhile
from typing import Any

from pydantic import BaseModel

from kvstore_cli import endpoints
from kvstore_cli.errors import CommandError
from kvstore_cli.output import printable
from kvstore_client.engines.warming import KEYS_PARAMETER, Prefix

_PREFILL_TIMEOUT_S = 1800.0
# Two ways for the text to go on. The tokens that both prompts begin with are the text's own.
_ENDINGS = " A", "\n?"


class Role(StrEnum):
    """Where real requests have the text."""

    SYSTEM = "system"
    USER = "user"
    NONE = "none"  # at the start of a plain completion's prompt


class _Choice(BaseModel):
    prompt_token_ids: list[int] | None = None


class _Reply(BaseModel):
    choices: list[_Choice]
    prompt_token_ids: list[int] | None = None
    kv_transfer_params: dict[str, Any] | None = None


@dataclass(frozen=True)
class Engine:
    url: str
    model: str
    fields: dict[str, Any]  # that real requests have too, such as `tools` or `cache_salt`

    def tokens_of(self, text: str, role: Role) -> list[int]:
        """The tokens that real requests begin with.

        Only the engine knows its chat template and its defaults, so it is sent two such requests.
        """
        pairs = zip(*(self._probe(text.rstrip() + end, role) for end in _ENDINGS), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def prefill(self, tokens: list[int]) -> Prefix:
        """The engine leaves the last token out, which suits: it may merge with what follows."""
        fields = {name: self.fields[name] for name in self.fields.keys() & {"cache_salt"}}
        fields |= {"prompt": tokens, "kv_transfer_params": {KEYS_PARAMETER: True}}
        match (self._post("completions", fields).kv_transfer_params or {}).get(KEYS_PARAMETER):
            case None:
                raise CommandError(self._unsupported())
            case {"error": cause}:
                raise CommandError(f"the engine cannot store it: {printable(str(cause))[:200]}")
            case answer:
                try:
                    return Prefix.from_json(answer)
                except ValueError:
                    raise CommandError(f"{self.url} gave keys that are malformed") from None

    def _probe(self, text: str, role: Role) -> list[int]:
        fields = self.fields | {"return_token_ids": True}
        if role is Role.NONE:
            reply = self._post("completions", fields | {"prompt": text})
        else:
            messages = [{"role": role.value, "content": text}]
            messages += [{"role": "user", "content": "Hello"}] * (role is Role.SYSTEM)
            reply = self._post("chat/completions", fields | {"messages": messages})
        for tokens in reply.prompt_token_ids, *(each.prompt_token_ids for each in reply.choices):
            if tokens:
                return tokens
        raise CommandError(self._unsupported())

    def _post(self, path: str, fields: dict[str, Any]) -> _Reply:
        body = fields | {"model": self.model, "max_tokens": 1, "stream": False}
        return asyncio.run(endpoints.call(f"{self.url}/{path}", _Reply, _PREFILL_TIMEOUT_S, body))

    def _unsupported(self) -> str:
        return (
            f"{self.url} did not give the prompt's tokens and keys. It must be vLLM, with this "
            "release's KVStoreConnector, and any proxy must pass kv_transfer_params on. Blocks "
            "that go through LMCache or SGLang cannot be kept"
        )


def choose_model(url: str) -> str:
    """The engine's first."""
    if not (models := asyncio.run(endpoints.list_models(url))):
        raise CommandError(f"{url} lists no model; name one with --model")
    return models[0].id
