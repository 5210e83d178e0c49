"""The calls of SGLang's storage threads. A page counts only if all of its blocks do."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)

from kvstore import Keys
from kvstore.arrays import Mask, leading
from kvstore.keys import fingerprints
from kvstore.names import UNKNOWN
from kvstore.namespace import check_codec
from kvstore.protocol import MAX_KEYS
from kvstore_client.engines import common, identity
from kvstore_client.engines.sglang import naming
from kvstore_client.engines.sglang.pages import PoolPages
from kvstore_client.engines.sglang.watch import watcher

log = logging.getLogger(__name__)

Move = Callable[[Keys, Any], Mask]

_KV = PoolName.KV.value
_SETTINGS = (
    "revision",
    "codec",
    "backend_name",
    "module_path",
    "class_name",
    "interface_v1",
    "allocator",
    "hicache_storage_pass_prefix_keys",
)


class KVStoreStorage(HiCacheStorage):
    rank_keyed_mha_drafts = True

    def __init__(self, config: Any, _: Any = None) -> None:
        if config.dcp_size > 1 or config.unified_suffixes or config.unified_pool_plans:
            raise ValueError(
                "kvstore supports neither decode context parallelism nor the unified key scheme"
            )
        check_codec(config.extra_config.get("codec"))  # before the weights are read
        self._client = common.connect(config.extra_config, _SETTINGS)
        self._config = config
        self._engine, self._fields = naming.identify(config, attached_late=watcher().began_late)
        self._pools: dict[str, PoolPages] = {}
        self._epoch = ""
        self._stale = False

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name = str(host_pool_name)
        self._pools[name] = PoolPages(name, host_pool, self._engine, self._config)

    def on_host_pools_registered(self) -> None:
        self._describe_cache()

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """The node is shown the pages before these too, so that it keeps the prompt in order."""
        if self._is_stale():
            return 0
        pages = self._pools[_KV]
        room = MAX_KEYS // pages.per_page - len(keys)  # for earlier pages, in one request
        before = (_pages_before(extra_info) or [])[-room:] if room > 0 else []
        if not before:
            return self._client.match(self._keys(_KV, keys)) // pages.per_page
        blocks = self._keys(_KV, before + keys)
        held = np.zeros(len(blocks), bool)
        self._client.match(blocks, cached=len(before) * pages.per_page, held=held)
        return leading(pages.whole(held)[len(before) :])

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move_pages(self._client.get_into, _KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move_pages(self._client.put, _KV, keys, host_indices, extra_info)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        """The prefixes for which every pool has what it needs."""
        stored = self.batch_exists(keys, extra_info)
        usable = np.ones(stored, bool)  # by length, from 1
        hits = {_KV: stored}
        for transfer in pool_transfers or ():
            if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
                continue  # which is a miss for that pool alone
            trailing = transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
            window = max(len(transfer.keys or ()), 1) if trailing else stored
            held = self._client.contains(self._keys(transfer.name, keys[:stored]))
            whole = _whole_windows(self._pools[transfer.name].whole(held), window)
            hits[transfer.name] = _longest(whole)
            usable &= whole
        hits = {name: count for name, count in hits.items() if count}
        return PoolTransferResult(_longest(usable), hits, (np.flatnonzero(usable) + 1).tolist())

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_pools(self._client.get_into, transfers)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move_pools(self._client.put, transfers)

    # Without `interface_v1`, SGLang copies each page to or from a tensor, and calls these.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        pages = target_locations
        if pages is None:
            pages = [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
        hit = self._move(self._client.get_into, _KV, keys, pages)
        return [page if found else None for page, found in zip(pages, hit, strict=True)]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return all(self._move(self._client.put, _KV, keys, values))

    def clear(self) -> None:
        """Moves to keys of its own. It deletes nothing, as other engines may use the pages."""
        self._epoch = secrets.token_hex(16)
        self._describe_cache()

    def close(self) -> None:
        self._client.close()

    def _describe_cache(self) -> None:
        """All ranks give the same description, and the first logs it."""
        config = self._config
        fields = self._fields | self._pools[_KV].fields | {"cleared": bool(self._epoch) or None}
        if any(pages.is_per_rank for pages in self._pools.values()):
            fields[naming.WIDTH] = config.tp_size
        space = replace(self._engine, layout=identity.digest(fields))
        ranks = config.tp_rank, config.pp_rank, config.attn_cp_rank, config.dp_rank
        common.describe_cache(self._client, space, fields, quiet=any(ranks))

    def _move_pools(self, move: Move, transfers: Any) -> dict[str, list[bool]]:
        moved: dict[str, list[bool]] = {}
        for each in transfers:
            pages = self._move_pages(move, each.name, each.keys or [], each.host_indices)
            moved.setdefault(each.name, []).extend(pages)
        return moved

    def _move_pages(
        self, move: Move, pool: str, names: list[str], indices: Any, extra_info: Any = None
    ) -> list[bool]:
        pages = self._pools[pool]
        fits = indices is not None and len(indices) == len(names) * pages.span
        if not fits or (buffers := pages.buffers(indices)) is None:
            return [False] * len(names)  # as SGLang's own back ends answer
        return self._move(move, pool, names, buffers, extra_info)

    def _move(
        self, move: Move, pool: str, names: list[str], buffers: Any, extra_info: Any = None
    ) -> list[bool]:
        if self._is_stale():
            return [False] * len(names)
        pages, keys = self._pools[pool], self._keys(pool, names)
        # With more pools, a page also depends on their pages, of which its parent says nothing.
        if len(self._pools) == 1 and (before := _pages_before(extra_info)) is not None:
            _link(keys, self._keys(pool, before[-1:])[-1:], len(before) * pages.per_page)
        return list(pages.whole(common.in_calls(move, keys, buffers, pages.block_bytes)).tolist())

    def _keys(self, pool: str, names: list[str]) -> Keys:
        keys = self._pools[pool].keys(names, self._epoch)
        # A request's salt is hidden inside SGLang's hash. This makes `kvstore clear --salt` fail,
        # since it cannot tell whose these blocks are.
        keys.lineage["salt"] = UNKNOWN
        return common.unlinked(keys)

    def _is_stale(self) -> bool:
        """After an update, pages in SGLang's own tiers may come from either set of weights."""
        if not self._stale and watcher().weights_have_changed():
            log.warning("kvstore: the weights have changed, so the store is off until a restart")
            self._stale = True
        return self._stale


def _pages_before(extra_info: Any) -> list[str] | None:
    """The prompt's earlier pages, if SGLang is set to pass them."""
    return extra_info.prefix_keys if extra_info else None


def _link(keys: Keys, parent: Keys, depth: int) -> None:
    """Gives keys their places in a prompt. The first is at `depth`, after `parent` unless at 0."""
    keys.lineage["depth"] = np.arange(depth, depth + len(keys))
    keys.lineage["parent"][0 if depth else 1 :] = fingerprints((parent + keys).digests[:-1])


def _whole_windows(stored: Mask, window: int) -> Mask:
    """For each page, whether the `window` pages that end with it are stored, or all there are."""
    missing = np.concatenate(([0], np.cumsum(~stored)))
    whole: Mask = missing[1:] == missing[np.maximum(np.arange(1, len(missing)) - window, 0)]
    return whole


def _longest(usable: Mask) -> int:
    return int(np.flatnonzero(usable).max(initial=-1)) + 1
