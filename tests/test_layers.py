"""`make lint` checks the layers of only those packages that .importlinter names."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOPS = "kvstore", "cli/kvstore_cli", "client/kvstore_client", "server/kvstore_server"


def test_every_package_has_its_layers_listed():
    packages = {
        ".".join(file.parent.relative_to((ROOT / top).parent).parts)
        for top in TOPS
        for file in (ROOT / top).rglob("__init__.py")
    }
    listed = re.findall(r"^containers = (.*)", (ROOT / ".importlinter").read_text(), re.MULTILINE)
    assert packages - set(listed) == {"kvstore.v1"}  # which is generated
