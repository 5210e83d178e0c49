import subprocess
import sys
from pathlib import Path

from tests.engines.dynamo import OWN_NETWORK


def test_dynamos_indexer_follows_a_real_engine():
    """In a network of its own, since the indexer listens on every address."""
    cases = Path(__file__).with_name("dynamo_cases.py")
    command = [*OWN_NETWORK, sys.executable, "-m", "pytest", "-q", "--tb=short", cases]
    assert subprocess.run(command, check=False).returncode == 0
