"""The parts of the connector that need no running engine."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, RSWAManager

from kvstore import Namespace
from kvstore.keys import fingerprints
from kvstore_client.engines import identity
from kvstore_client.engines.vllm.chain import Chain
from kvstore_client.engines.vllm.groups import cache_groups
from kvstore_client.engines.vllm.parts import Parts, block_by_block

SPACE = Namespace("model", "bfloat16", 2)
SPANS = Namespace("model", "bfloat16", 16)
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


@seeded
@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([(16, 1), (64, 4), (64, 1), (24, 1)]))
def test_a_ranks_parts_are_a_chain_with_the_keys_and_places_of_width_one(ranks, cut):
    (block_tokens, rows), held = cut, 8 // ranks
    spans = Chain(SPANS, TOKENS, []).keys(block_tokens, 0, 9)
    whole = Parts(0, 0, rows, 8, range(8)).keys(spans, 9)
    assert whole.lineage["depth"].tolist() == list(range(len(set(whole))))
    for first in range(0, 8, held):
        own = Parts(0, 0, rows, 8, range(first, first + held)).keys(spans, 9)
        same = whole[own.lineage["depth"]]
        assert own == same and np.array_equal(own.lineage["route"], same.lineage["route"])
        assert set(own.lineage["depth"] % 8) == set(range(first, first + held))
        parents = [same.lineage["parent"][0], *fingerprints(own.digests[:-1])]
        assert own.lineage["parent"].tolist() == parents


def test_stages_groups_and_counts_of_heads_have_keys_of_their_own():
    spans = Chain(SPANS, TOKENS, []).keys(16, 0, 30)
    cuts = [Parts(s, g, 1, n, range(n)) for s in (0, 1) for g in (0, 1) for n in (1, 2)]
    keys = block_by_block(cuts, spans, 30)
    assert len(set(keys)) == 12 * 30
    assert keys[12:24] == block_by_block(cuts, spans[1:2], 1)


def test_a_snapshot_in_the_hubs_cache_has_the_hubs_name_and_commit():
    snapshot = f"/cache/models--org--a-model/snapshots/{'0a' * 20}"
    assert (identity.model_name(snapshot), identity.weights(snapshot)) == ("org/a-model", "0a" * 20)
    assert identity.model_name(f"{snapshot}/q4.gguf") == f"{snapshot}/q4.gguf"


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
