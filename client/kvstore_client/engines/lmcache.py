"""A `native_plugin` adapter for LMCache's server. See docs/lmcache.md.

LMCache submits batches, which may not block, and polls a descriptor for their outcomes. It keeps
a batch's buffers until it has drained that outcome, so every batch must get one.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from kvstore import Keys, Namespace
from kvstore.arrays import Mask
from kvstore.namespace import check_codec
from kvstore_client import Client
from kvstore_client.engines import common, identity, lmcache_labels

log = logging.getLogger(__name__)

# LMCache gives each of its modules a handler of its own. This is the one that loads plugins.
_LMCACHE_LOG = "lmcache.v1.distributed.l2_adapters.native_plugin_l2_adapter"
# LMCache's keys cover the model's name, the tokens, images, salt and rank, and nothing else.
# For a chunk with no label, `trust_settings` takes the rest from these.
_DESCRIPTION = {
    "revision": "a commit or fingerprint of the weights, which LMCache's keys leave out",
    "dtype": "the type of the KV cache, such as bfloat16 or fp8_e4m3",
    "engine": "the engine's version, and its quantisation, RoPE and parallelism flags",
    "lora": "'none' if no request uses one, or 'salted' if its cache_salt names its adapter",
}
_READ_THREADS = 4
_DESCRIBED_CACHES = 32  # of those that were last stored to


class Completion(NamedTuple):
    batch: int
    ok: bool
    error: str
    per_key: list[bool]


class KVStorePlugin:
    def __init__(self, **settings: Any) -> None:
        common.log_through(logging.getLogger(_LMCACHE_LOG))
        self._naming = _Naming(settings)
        self._client = common.connect(settings, ["codec", "trust_settings", *_DESCRIPTION])
        self._client_for = lru_cache(_DESCRIBED_CACHES)(self._describing_client)
        # Separate pools, so that a lookup never waits behind a load, nor a load behind a save.
        self._lookups = ThreadPoolExecutor(_READ_THREADS, "kvstore-lookup")
        self._loads = ThreadPoolExecutor(_READ_THREADS, "kvstore-load")
        self._writes = ThreadPoolExecutor(1, "kvstore-write")  # one, so that they stay in order
        self._batches = itertools.count()
        self._completions: SimpleQueue[Completion] = SimpleQueue()
        self._signal = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._closing = contextlib.ExitStack()
        self._closing.callback(os.close, self._signal)
        self._closing.enter_context(self._client)
        for threads in self._lookups, self._loads, self._writes:
            self._closing.enter_context(threads)

    def event_fd(self) -> int:
        return self._signal

    def submit_batch_exists(self, names: list[str]) -> int:
        return self._submit(self._lookups, names, self._look_up)

    def submit_batch_get(self, names: list[str], buffers: list[memoryview]) -> int:
        return self._submit(self._loads, names, partial(_move, self._client.get_into, buffers))

    def submit_batch_set(self, names: list[str], buffers: list[memoryview]) -> int:
        store = partial(self._store, names, buffers)
        return self._submit(self._writes, names, store, needs_all=True)

    def submit_batch_delete(self, names: list[str]) -> int:
        return self._submit(self._writes, names, self._client.delete)

    def drain_completions(self) -> list[Completion]:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._signal)  # first, so that no later completion loses its signal
        return [self._completions.get() for _ in range(self._completions.qsize())]

    def close(self) -> None:
        """Returns once nothing touches LMCache's buffers."""
        self._closing.close()

    def _submit(
        self,
        threads: ThreadPoolExecutor,
        names: list[str],
        work: Callable[[Keys], Mask],
        needs_all: bool = False,
    ) -> int:
        batch = next(self._batches)
        # A batch holds LMCache's memory, so it may not queue behind a frozen node for ever.
        queue_deadline = self._client.deadline()

        def run() -> Mask:
            if not self._naming.identifies(names) or queue_deadline.remaining_s <= 0:
                return np.zeros(len(names), bool)
            return work(self._naming.keys(names))

        def complete(job: Future[Mask]) -> None:
            if error := job.exception():
                log.warning("kvstore: a batch from LMCache failed: %r", error)
                outcome = Completion(batch, False, repr(error), [False] * len(names))
            else:
                ok = not needs_all or bool(job.result().all())
                outcome = Completion(batch, ok, "" if ok else "not stored", job.result().tolist())
            self._completions.put(outcome)
            os.eventfd_write(self._signal, 1)

        threads.submit(run).add_done_callback(complete)
        return batch

    def _look_up(self, keys: Keys) -> Mask:
        """A match, so that a busy node learns that the missing chunks grow a conversation."""
        self._client.match(keys, held=(held := np.zeros(len(keys), bool)))
        return held

    def _store(self, names: list[str], buffers: list[memoryview], keys: Keys) -> Mask:
        """One server may have engines of several caches, and one batch the chunks of several."""
        stored, run = np.zeros(len(keys), bool), slice(0, 0)
        for cache, its_names in itertools.groupby(names, _cache_of):
            run = slice(run.stop, run.stop + len(list(its_names)))
            stored[run] = _move(self._client_for(*cache).put, buffers[run], keys[run])
            if not stored[run].all():
                break
        return stored

    def _describing_client(self, model: str, summary: str) -> Client:
        client = self._client.forgiving()
        if summary:
            cache = lmcache_labels.described(model, summary, self._naming.codec)
            common.describe_cache(client, *cache)
        elif not model.endswith(lmcache_labels.MODEL_SUFFIX):
            common.describe_cache(client, *self._naming.trusted_cache(model))
        return client


class _Naming:
    """Turns LMCache's names for chunks into keys."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.codec = settings.get("codec")
        check_codec(self.codec)
        # A block's length in tokens is unknown, but a chunk's hash covers it.
        self._labelled = partial(
            Namespace, dtype="labelled", block_tokens=1, layout=version("lmcache"), codec=self.codec
        )
        self._trusts = common.flag(settings, "trust_settings")
        self._warned = False
        if not self._trusts:
            return
        for name, meaning in _DESCRIPTION.items():
            if not isinstance(settings.get(name), str) or not settings[name]:
                raise ValueError(f"kvstore needs the text setting {name!r}: {meaning}")
        if settings["lora"] not in ("none", "salted"):
            raise ValueError(f"kvstore's 'lora' must be {_DESCRIPTION['lora']}")
        self._needs_salt = settings["lora"] == "salted"
        self._fields = {
            "engine": f"lmcache {version('lmcache')}",
            "given engine": settings["engine"],
        }
        self._described = partial(
            Namespace,
            dtype=settings["dtype"],
            block_tokens=1,
            revision=settings["revision"],
            layout=identity.digest({"lmcache": version("lmcache"), "engine": settings["engine"]}),
            codec=self.codec,
        )

    def identifies(self, names: list[str]) -> bool:
        """Whether we know what all these chunks are computed with."""
        owners = map(_model_and_salt, names)
        salts = [salt for model, salt in owners if not model.endswith(lmcache_labels.MODEL_SUFFIX)]
        if self._trusts:
            # With lora="salted" only the salt names the adapter, so a chunk without one could
            # have come from any of them.
            return not self._needs_salt or all(salts)
        if salts and not self._warned:
            self._warned = True
            log.warning(
                "kvstore: an engine goes without the store, since its chunks do not say which "
                "weights made them. Give it KVStoreLMCacheConnector, or describe it and set "
                "trust_settings; see docs/lmcache.md."
            )
        return not salts

    def trusted_cache(self, model: str) -> tuple[Namespace, dict[str, Any]]:
        """What to give `describe_cache` for chunks with no label."""
        return self._described(identity.model_name(model)), self._fields

    def keys(self, names: list[str]) -> Keys:
        runs = itertools.groupby(names, _model_and_salt)
        return common.unlinked(Keys.join(self._run_keys(*owner, run) for owner, run in runs))

    def _run_keys(self, model: str, salt: str, names: Iterable[str]) -> Keys:
        if not model.endswith(lmcache_labels.MODEL_SUFFIX):
            return self._described(identity.model_name(model), salt=salt).named(names)
        # The label names the weights, so the model's path stays out of the key.
        space = self._labelled(lmcache_labels.served_name(model))
        keys = space.named(name.removeprefix(model) for name in names)
        keys.lineage["salt"] = lmcache_labels.salt_tag(salt)
        return keys


def _model_and_salt(name: str) -> tuple[str, str]:
    """A name reads `model@rank@group@hash[@salt]`. The node can delete by model or by salt."""
    model, _rank, _group, _hash, *salt = name.split("@", 4)
    return model, "".join(salt)


def _cache_of(name: str) -> tuple[str, str]:
    """Its model, and its label's summary if it has one."""
    model, salt = _model_and_salt(name)
    labelled = model.endswith(lmcache_labels.MODEL_SUFFIX)
    return model, lmcache_labels.summary_in(salt) if labelled else ""


def _move(move: Callable[[Keys, Any], Mask], buffers: list[memoryview], keys: Keys) -> Mask:
    return common.in_calls(move, keys, buffers, [view.nbytes for view in buffers])
