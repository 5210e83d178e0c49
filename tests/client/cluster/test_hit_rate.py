"""The nodes' counts of matched blocks add up to what the clients got."""

import pytest

from kvstore_client import Client
from tests.blocks import contents, eventually
from tests.client.cluster.nodes import holders, scattered

KEYS, ABSENT = scattered(60, "held"), scattered(20, "absent")


def counted(client):
    models = [model for node in client.stats().values() for model in node["models"]]
    assert {model["name"] for model in models} == {"test"}
    return [sum(model[f"{name}_blocks"] for model in models) for name in ("matched", "unmatched")]


def test_an_emptied_replica_does_not_lower_it(four, join):
    client = join(four, replicas=2)
    assert client.put(KEYS, contents(60, 8)).all()
    with Client(four[0].address) as emptying:
        assert emptying.delete(KEYS).any() and not holders(four[:1], KEYS).any()
    assert client.match(KEYS) == client.match(KEYS + ABSENT) == 60
    assert client.match(ABSENT[:1] + KEYS) == 0
    assert counted(client) == [120, 81]


@pytest.mark.parametrize("lane", ["tcp", "grpc"])
def test_a_client_reports_while_it_is_idle_and_as_it_closes(four, join, lane):
    client, observer = join(four, lane=lane), join(four)
    assert client.put(KEYS, contents(60, 8)).all() and client.match(KEYS + ABSENT) == 60
    eventually(lambda: counted(observer) == [60, 20], 5)
    assert client.match(KEYS) == 60
    client.close()
    eventually(lambda: counted(observer) == [120, 20], 5)
