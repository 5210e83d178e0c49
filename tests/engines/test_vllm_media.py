"""Media that a caller has named, under vLLM's engine core. See vllm_stand_in.py."""

import pytest
import torch
from vllm import SamplingParams
from vllm.config import ECTransferConfig
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.v1.engine import EngineCoreRequest

from kvstore_client.engines.vllm.media import MediaNamer

pytestmark = pytest.mark.usefixtures("one_thread")


def item(modality="image", **inputs):
    fields = {name: MultiModalFieldElem(x, MultiModalBatchedField()) for name, x in inputs.items()}
    data = MultiModalKwargsItem(fields) if inputs else None
    return MultiModalFeatureSpec(data, modality, "uuid", PlaceholderRange(20, 5), "uuid")


def received(engine, media):
    """The request as the scheduler gets it."""
    sampling = SamplingParams(max_tokens=1)
    sent = EngineCoreRequest("r", [*range(40)], [media], sampling, None, 0.0, None, None, None)
    return engine.core.preprocess_add_request(sent)[0]


def test_one_uuid_gives_other_content_another_name(stand_in, store):
    one, other = (stand_in(store.address) for _ in range(2))
    for modality in "image", "audio", "video":
        media = item(modality, values=[torch.ones(3)])
        first, same = received(one, media), received(other, media)
        changed = received(other, item(modality, values=[torch.zeros(3)]))
        names = [request.mm_features[0].identifier for request in (first, same, changed)]
        assert names[0] == names[1] != names[2]
        assert same.block_hashes[0] == changed.block_hashes[0]
        assert same.block_hashes[1] != changed.block_hashes[1]

    handle = item(address=64, monotonic_id=1)
    assert len({received(each, handle).mm_features[0].identifier for each in (one, other)}) == 2


@pytest.mark.parametrize("trusted", [False, True])
def test_a_name_whose_content_is_not_seen_counts_only_if_trusted(stand_in, store, trusted):
    engine = stand_in(store.address, settings={"trust_media_ids": trusted})
    request = received(engine, item())
    engine.core.add_request(request)
    assert engine.scheduler.connector.may_load_async(request) == trusted
    name = received(engine, item(values=torch.ones(3))).mm_features[0].identifier
    assert (name == "uuid") == trusted

    config = engine.core.vllm_config
    config.ec_transfer_config = ECTransferConfig()
    beside_an_encoder = MediaNamer(config, engine.core, trust_ids=trusted)
    assert beside_an_encoder.can_share(received(engine, item(values=torch.ones(3)))) == trusted
