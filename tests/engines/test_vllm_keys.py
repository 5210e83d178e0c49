"""The parts of the connector that need no running engine."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, RSWAManager

from kvstore import Namespace
from kvstore.keys import fingerprints
from kvstore_client.engines import identity
from kvstore_client.engines.vllm.chain import Chain, part_keys
from kvstore_client.engines.vllm.groups import cache_groups
from kvstore_client.engines.vllm.messages import Shard
from tests.engines.vllm_pages import pages_over

SPACE = Namespace("model", "bfloat16", 1)
TOKENS = list(range(600))
seeded = settings(derandomize=True, deadline=None, max_examples=50)


def image(offset, identifier):
    position = SimpleNamespace(offset=offset, length=5)
    return SimpleNamespace(mm_position=position, modality="image", identifier=identifier)


@seeded
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)).map(sorted), max_size=8))
def test_keys_do_not_depend_on_the_order_in_which_they_are_asked_for(ranges):
    whole = Chain(SPACE, TOKENS, [image(131, "a")]).keys(2, 0, 300)
    chain = Chain(SPACE, TOKENS, [image(131, "a")])
    for start, end in ranges:
        keys = chain.keys(2, start, end)
        assert keys == whole[start:end]
        assert np.array_equal(keys.lineage, whole.lineage[start:end])


@seeded
@given(st.integers(0, 599), st.booleans())
def test_a_change_moves_its_blocks_key_and_all_later_ones(place, in_image):
    tokens = TOKENS if in_image else [*TOKENS[:place], 9999, *TOKENS[place + 1 :]]
    one = Chain(SPACE, TOKENS, [image(place, "a")]).keys(2, 0, 300)
    other = Chain(SPACE, tokens, [image(place, "b" if in_image else "a")]).keys(2, 0, 300)
    assert [a == b for a, b in zip(one, other, strict=True)] == [n < place // 2 for n in range(300)]


def test_each_part_is_a_chain_of_its_own_on_the_same_route():
    keys = Chain(SPACE, TOKENS, []).keys(2, 0, 300)
    parts = [part_keys(keys, Shard(s, r), g) for s in (0, 1) for r in (0, 1) for g in (0, 1)]
    assert len({key for part in parts for key in part}) == 8 * 300
    for part in parts:
        assert part.lineage["parent"].tolist() == [0, *fingerprints(part.digests[:-1]).tolist()]
        assert part.lineage["depth"].tolist() == list(range(300))
        assert np.array_equal(part.lineage["route"], keys.lineage["route"])


def test_a_snapshot_in_the_hubs_cache_has_the_hubs_name_and_commit():
    snapshot = f"/cache/models--org--a-model/snapshots/{'0a' * 20}"
    assert (identity.model_name(snapshot), identity.weights(snapshot)) == ("org/a-model", "0a" * 20)
    assert identity.model_name(f"{snapshot}/q4.gguf") == f"{snapshot}/q4.gguf"


def paged(order, blocks, rows_per_block=1):
    """A cache over [layer, block, head, token, channel], laid out in memory in this order."""
    shape = (3, blocks * rows_per_block, 2, 4, 8)
    memory = torch.zeros([shape[axis] for axis in order], dtype=torch.bfloat16)
    cache = memory.permute(*np.argsort(order).tolist())
    return pages_over(cache, rows_per_block), cache.unflatten(1, (blocks, rows_per_block))


@pytest.mark.parametrize(
    ("order", "rows"),
    [
        ((0, 1, 2, 3, 4), 1),
        ((0, 1, 3, 2, 4), 1),
        ((0, 1, 3, 2, 4), 2),
        ((0, 2, 1, 3, 4), 1),
        ((1, 0, 2, 3, 4), 1),
        ((1, 0, 3, 2, 4), 1),
        ((1, 2, 0, 3, 4), 1),
    ],
)
def test_a_block_moves_whole_in_each_of_the_gpu_layouts(order, rows, start_node, connect):
    client, keys = connect(start_node()), SPACE.named(["block"])
    (source, written), (target, read) = paged(order, 5, rows), paged(order, 9, rows)
    written.normal_()
    assert source.digest == target.digest
    assert client.put(keys, source.paged[0][[3]]).all()
    assert client.get_into(keys, target.paged[0][[7]]).all()
    assert torch.equal(read[:, 7], written[:, 3])
    target.clear(0, np.array([7]))
    assert not read.any()


def test_layouts_with_other_bytes_have_other_digests():
    layouts = paged((0, 1, 2, 3, 4), 5), paged((0, 1, 3, 2, 4), 5), paged((0, 1, 2, 3, 4), 5, 2)
    assert len({pages.digest for pages, _ in layouts}) == 3


@pytest.mark.parametrize(("kind", "cacheable"), [(RSWAManager, (0,)), (FullAttentionManager, ())])
def test_a_cache_with_other_rules_is_refused(kind, cacheable):
    coordinator = SimpleNamespace(single_type_managers=[object.__new__(kind)])
    config = SimpleNamespace(
        prefix_cacheable_group_ids=cacheable,
        kv_cache_groups=[SimpleNamespace(layer_names=["layers.0"])],
    )
    with pytest.raises(
        ValueError, match=rf"cannot restore the cache of layers.0 \({kind.__name__}"
    ):
        cache_groups(SimpleNamespace(coordinator=coordinator), config)


def test_a_fingerprint_follows_content_and_not_place(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "weights").write_bytes(bytes(1 << 20))
    before = identity.weights(str(folder))
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / ".cache").write_text("left by a download")
    assert identity.weights(str(copy)) == before

    with (folder / "weights").open("r+b") as weights:
        weights.seek(345_678)
        weights.write(b"\1")
    shutil.copystat(copy / "weights", folder / "weights")
    assert identity.weights(str(folder)) != before
