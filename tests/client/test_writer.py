import socket
import sys
from types import SimpleNamespace

import pytest

from kvstore_client import Client
from kvstore_client.node.writer import chosen_writer, default_writer


class Cuda:
    """Stands in for `torch.cuda`, in a process that computes on the second of three GPUs."""

    started = False

    def is_initialized(self):
        return self.started

    def device_count(self):
        return 3

    def memory_reserved(self, device):
        return [2 << 20, 70 << 30, 0][device]

    def get_device_properties(self, device):
        return SimpleNamespace(uuid=f"uuid{device}")


def test_the_default_gains_the_gpu_once_one_is_in_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=(cuda := Cuda())))
    assert default_writer() == socket.gethostname()
    cuda.started = True
    assert default_writer() == f"{socket.gethostname()}/GPU-uuid1"


def test_the_caller_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("KVSTORE_WRITER", "rack 7\r\n")
    assert (chosen_writer(None), chosen_writer("mine")) == ("rack 7", "mine")


@pytest.mark.parametrize("name", ["", "#1", "a\nb", "x" * 257, 7])
def test_a_bad_name_is_refused_at_once(name):
    with pytest.raises(ValueError, match="a writer's name"):
        Client("127.0.0.1:1,127.0.0.1:2", writer=name)
