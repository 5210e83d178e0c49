import re
from pathlib import Path

import pytest

from kvstore.protocol import DEFAULT_ADDRESS
from kvstore_server.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
def test_the_first_example_runs(start_node, page):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    assert "assert" in code
    exec(code.replace(f'"{DEFAULT_ADDRESS}"', f'"{start_node().address}", timeout=20'))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [
        name
        for name in Settings.model_fields
        if f"--{name.replace('_', '-')}" not in text and f"KVSTORE_{name.upper()}" not in text
    ] == []
