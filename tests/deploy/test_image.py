import json
import subprocess

from tests.deploy import images
from tests.deploy.containers import Container, eventually, owned


def denying(call):
    """Fails one system call, as a seccomp profile would."""
    quietly = "--follow-forks", "--output=/dev/null", f"--trace={call}"
    return "strace", *quietly, f"--inject={call}:error=EPERM"


def test_it_is_not_root_and_refuses_to_serve_without_secrets(image, network):
    container = Container(network, network.add_host(), image.root, image.user, image.environment)
    assert container.run("id", "-u").strip() != "0"
    result = container.attempt(*image.entrypoint)
    assert result.returncode == 2 and "kvstore secrets" in result.stderr


def test_the_doctor_knows_a_containers_troubles(image, network, tmp_path):
    mounts = [(owned(tmp_path / "roots"), "/data", False)]
    host = network.add_host()
    container = Container(network, host, image.root, image.user, image.environment, mounts)
    result = container.attempt(
        *denying("io_setup"), "kvstore", "doctor", "--drive=/data:8M", "--json"
    )
    checks = {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.returncode == 1
    assert "cannot write" in checks["drive /data"]["found"]
    assert "--link-speed" in checks["link"]["change"]
    assert checks["kernel AIO"]["status"] == "fail"


def test_a_node_starts_where_it_may_not_bind_its_memory(image, network, capfd):
    container = Container(network, network.switch, image.root, image.user, image.environment)
    flags = "--listen=127.0.0.1:7400", "--metrics=127.0.0.1:9400", "--ram=16M", "--numa-node=0"
    container.start(*denying("set_mempolicy"), *image.entrypoint, *flags)
    eventually(lambda: container.fetch("http://127.0.0.1:9400/readyz"))
    assert "CAP_SYS_NICE" in capfd.readouterr().err


def test_two_lines_add_the_client_to_an_engines_image(image, network, tmp_path):
    # An environment that has the dependencies already stands in for the engine's.
    subprocess.run(["cp", "--archive", "--link", image.root, tmp_path / "engine"], check=True)
    (tmp_path / "engine/opt/kvstore").rename(tmp_path / "engine/opt/engine")
    stock = images.Image(tmp_path / "engine", {"PATH": f"/opt/engine/bin:{images.BASE_PATH}"})
    stock.run("python3 -m ensurepip && python3 -m pip uninstall --yes llm-kvstore")
    container = Container(network, network.switch, stock.root, 1000, stock.environment)
    check = "python3", "-c", "from kvstore_client import Client"
    assert "No module named" in container.attempt(*check).stderr

    dockerfile = images.DOCKER / "engine.Dockerfile"
    images.build(dockerfile, tmp_path, {"$ENGINE": stock, "llm-kvstore": image})
    container.run(*check)
    manual = (images.ROOT / "docs/operations.md").read_text()
    assert all(line in manual for line in dockerfile.read_text().splitlines()[-2:])
