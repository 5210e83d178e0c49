"""The connector under vLLM's asynchronous scheduler, as GPU users run it.

A stand-in forward pass checks every slot that attention would read. See vllm_stand_in.py.
"""

import pytest

from tests.engines.vllm_models import new_prompt
from tests.engines.vllm_stand_in import BLOCK_TOKENS, stand_in_engines


@pytest.fixture
def start():
    with stand_in_engines() as start:
        yield start


@pytest.mark.parametrize(
    "options", [{}, {"ranks": 2}, {"window": 40}, {"layout": "BLHNC"}], ids=str
)
def test_an_engine_loads_what_another_has_read_and_generated(start, store, options):
    first, second = start(store.address, **options), start(store.address, **options)
    prompt = new_prompt(300)
    turn = prompt + first.generate(prompt, 40).tokens
    first.settle()
    assert second.generate(turn).computed_tokens == len(turn) % BLOCK_TOKENS
    second.settle()
    assert second.stats["loaded_bytes"]
