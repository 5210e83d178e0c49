"""A stand-in for a GPU: a stream that runs its work late, and a forward pass that checks the cache.

The forward pass computes nothing. It fills each slot with a value that follows from the weights,
the layer, the head and every token up to that slot, so it knows what any slot should hold.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

VOCABULARY = 1000
_REJECTED_DRAFT = -1  # what such a token leaves in its slot


class _ThisThread(threading.local):
    stream = None  # only the thread that runs a rank's model has one


this_thread = _ThisThread()


class Stream:
    """Runs work in order, in another thread, and none of it before `release`."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1, "stand-in-stream")
        self._released = threading.Event()

    def queue(self, work, *args):
        released = self._released

        def run():
            released.wait()
            return work(*args)

        return self._thread.submit(run)

    def release(self):
        self._released.set()
        self._released = threading.Event()

    def close(self):
        self.release()
        self._thread.shutdown()


class Event:
    """In place of `torch.cpu.Event`: it completes after all that was queued before `record`."""

    def __init__(self, **_options):
        self._reached = Future()
        self._reached.set_result(None)

    def record(self, stream=None):
        if this_thread.stream:
            self._reached = this_thread.stream.queue(lambda: None)

    def query(self):
        return self._reached.done()

    def synchronize(self):
        if this_thread.stream:
            this_thread.stream.release()
        self._reached.result()

    def wait(self, stream=None):
        """A copy on the CPU runs in its caller's thread, so that thread must do the waiting."""
        self.synchronize()


def synchronize(device=None):
    """In place of `torch.cpu.synchronize`."""
    event = Event()
    event.record()
    event.synchronize()


class StandInForCausalLM(torch.nn.Module):
    """One weight, and the methods by which vLLM recognises a model that generates text."""

    def __init__(self, vllm_config=None, prefix=""):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def load_weights(self, weights):
        self.load_state_dict(dict(weights))

    def embed_input_ids(self, input_ids): ...

    def forward(self, input_ids, positions): ...

    def compute_logits(self, hidden_states): ...


class Text:
    """Tokens, and for each of them a hash of the text up to there."""

    def __init__(self, tokens):
        self.hashes = []
        for token in tokens:
            self._append(token)

    def generate(self, count):
        return [self._append(self.hashes[-1] % VOCABULARY) for _ in range(count)]

    def _append(self, token):
        self.hashes.append(hash((*self.hashes[-1:], int(token))))
        return token


class Layer(NamedTuple):
    cache: torch.Tensor  # [block, head, token, channel]
    group: int
    window: int | None


class WrongRead(NamedTuple):
    request_id: str
    rank: int
    layer: int
    position: int  # the first that was wrong


@dataclass
class _Running:
    text: Text
    tables: tuple[list[int], ...]
    computed: int  # the scheduler's count runs ahead of this, since it cannot foresee rejections


class ForwardPass:
    """One rank's. It knows of requests only what the scheduler's outputs have told it."""

    def __init__(self, model, layers, rank, first_head, step_s, prefill_rate):
        self.step_s = step_s
        self.prefill_rate = prefill_rate
        self.wrong_reads = []
        self.rejected_drafts = self.zeroed_blocks = 0
        self._model = model
        self._layers = layers
        self._words = [layer.cache.view(torch.int64).numpy() for layer in layers]
        self._rank, self._first_head = rank, first_head
        self._running = {}

    def run(self, step):
        """Gives the tokens that each scheduled request has sampled."""
        if tokens := step.total_num_scheduled_tokens:
            time.sleep(self.step_s + tokens / self.prefill_rate)
        self._update_requests(step)
        if new_blocks := step.new_block_ids_to_zero:
            self.zeroed_blocks += len(new_blocks)
            for words in self._words:
                words[new_blocks] = 0
        sampled, spans = [], []
        for name, count in step.num_scheduled_tokens.items():
            request = self._running[name]
            start = request.computed
            drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
            sampled.append(self._advance(request, count, drafts))
            self._write(request, start, start + count)
            spans.append((name, start))
        # A request may read blocks that another one fills in the same step.
        for name, start in spans:
            self._check(name, start)
        return sampled

    def _update_requests(self, step):
        for new in step.scheduled_new_reqs:  # which include those that resume after a preemption
            text = Text(new.prefill_token_ids)
            self._running[new.req_id] = _Running(text, new.block_ids, new.num_computed_tokens)
        cached = step.scheduled_cached_reqs
        for name, additions in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, ids in zip(self._running[name].tables, additions or (), strict=False):
                table += ids

    def _advance(self, request, count, drafts):
        request.computed += count - drafts
        if request.computed < len(request.text.hashes):
            return []
        accepted = request.text.hashes[-1] % (drafts + 1)
        self.rejected_drafts += drafts - accepted
        request.computed += accepted
        return request.text.generate(accepted + 1)

    def _write(self, request, start, end):
        for number, words in enumerate(self._words):
            words[self._slots(request, number, start, end)] = _REJECTED_DRAFT
            kept = request, number, start, request.computed
            words[self._slots(*kept)] = self._values(*kept)

    def _check(self, name, start):
        request = self._running[name]
        for number, layer in enumerate(self._layers):
            first = max(0, start - layer.window + 1) if layer.window else 0
            read = request, number, first, request.computed
            wrong = (self._words[number][self._slots(*read)] != self._values(*read)).any((1, 2))
            if wrong.any():
                position = first + int(wrong.argmax())
                self.wrong_reads.append(WrongRead(name, self._rank, number, position))

    def _slots(self, request, number, start, end):
        layer = self._layers[number]
        places, offsets = np.divmod(np.arange(start, end), layer.cache.shape[2])
        return np.array(request.tables[layer.group])[places], slice(None), offsets

    def _values(self, request, number, start, end):
        """[token, head, word], with no two words alike."""
        _, heads, _, words = self._words[number].shape
        source = hash((self._model.weight.item(), number))
        tokens = np.array(request.text.hashes[start:end], np.int64) ^ source
        places = np.arange(heads * words).reshape(heads, words) + self._first_head * words
        return tokens[:, None, None] + places
