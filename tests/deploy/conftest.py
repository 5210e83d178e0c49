import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.deploy import images
from tests.deploy.containers import Network


def pytest_collection_modifyitems(items):
    # The first test installs the image's packages.
    for item in items:
        if item.path.parent.name == "deploy":
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    given = {"context": images.context(folder / "context")}
    yield images.build(images.DOCKER / "Dockerfile", folder, given)
    shutil.rmtree(folder)


@pytest.fixture
def network(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, tmp_path)  # the drives are large
        yield Network(tmp_path, stack)


@pytest.fixture
def engine():
    """Puts or gets some blocks from a container. Returns the lanes that it used."""
    code = Path(__file__).with_name("engine.py").read_text()
    return lambda container, *arguments: json.loads(container.run("python", "-c", code, *arguments))
