import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.local import LocalNode
from tests.blocks import chain, eventually
from tests.scraping import MetricsPort
from tests.server.flash.faulty import QuicklyHealingNode, set_fault
from tests.server.transport.test_lanes import rpc

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING

SLOW_RECOVERY = """
import time
from kvstore_server import main
from kvstore_server.flash.recovery import Recovery

def prepare(recovery, missed, prepare=Recovery.prepare):
    while recovery._files.folder.with_name("pause").exists():
        time.sleep(0.02)
    prepare(recovery, missed)

Recovery.prepare = prepare
main.main()
"""


class PausingNode(LocalNode):
    """Its recovery lasts as long as there is a file named pause beside its drive."""

    command = (sys.executable, "-c", SLOW_RECOVERY)


def test_probes_follow_recovery_and_draining(tmp_path, connect):
    port, folder, keys = MetricsPort(), tmp_path / "drive", chain(1)

    def probes():
        with contextlib.suppress(ConnectionRefusedError):
            return port.get("/healthz")[0], *port.get("/readyz")

    with contextlib.ExitStack() as stack:
        node = stack.enter_context(PausingNode("--ram=8MiB", f"--drive={folder}:8MiB", port.flag))
        client = connect(node)
        assert client.put(keys, [b"block"]).all() and node.stop() == 0

        (pause := tmp_path / "pause").touch()
        starting = stack.enter_context(ThreadPoolExecutor()).submit(node.start)
        stack.callback(pause.unlink, missing_ok=True)
        assert eventually(probes) == (200, 503, "recovering\n")
        assert port.scrape()("state", state="recovering") == 1
        channel = stack.enter_context(grpc.insecure_channel(node.address))
        health, whole = HealthStub(channel), HealthCheckRequest()
        assert health.Check(whole, wait_for_ready=True, timeout=20).status == NOT_SERVING
        watch, leaver = (health.Watch(whole, timeout=60) for _ in range(2))
        assert next(watch).status == next(leaver).status == NOT_SERVING
        leaver.cancel()
        assert client.get(keys) == [None]
        assert "recovering" in client.stats()[node.address]["error"]

        pause.unlink()
        starting.result()
        assert next(watch).status == SERVING
        assert probes() == (200, 200, "serving\n")
        assert client.get(keys) == [b"block"]

        rpc(channel, protocol.DRAIN)(pb.DrainRequest(draining=True))
        assert next(watch).status == NOT_SERVING
        assert health.Check(HealthCheckRequest(service=protocol.SERVICE)).status == NOT_SERVING
        assert probes() == (200, 503, "draining\n")
        assert client.get(keys) == [b"block"]

        rpc(channel, protocol.DRAIN)(pb.DrainRequest(draining=False))
        assert next(watch).status == SERVING
        with pytest.raises(grpc.RpcError) as caught:
            health.Check(HealthCheckRequest(service="other"))
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_node_is_not_ready_while_no_drive_works(tmp_path, drives, connect):
    port, folders = MetricsPort(), [tmp_path / "drive0", tmp_path / "drive1"]
    with (
        QuicklyHealingNode("--ram=8MiB", *drives(2, "8MiB"), port.flag) as node,
        grpc.insecure_channel(node.address) as channel,
    ):
        client, watch = (
            connect(node, timeout=20),
            HealthStub(channel).Watch(HealthCheckRequest(), timeout=60),
        )
        assert next(watch).status == SERVING
        set_fault(folders[0], sync="EIO")
        assert client.put(chain(2), [bytes(1 << 16)] * 2).all() and client.flush()
        assert port.scrape()("drive_failures_total") == 1
        assert port.get("/readyz") == (200, "serving\n")

        set_fault(folders[1], sync="EIO")
        assert client.put(keys := chain(1, "ram"), [b"block"]).all() and not client.flush()
        assert next(watch).status == NOT_SERVING
        assert (port.get("/healthz")[0], *port.get("/readyz")) == (200, 503, "degraded\n")
        assert port.scrape()("state", state="degraded") == 1
        assert client.get(keys) == [b"block"]

        set_fault(folders[0])
        assert next(watch).status == SERVING
        assert client.flush()
