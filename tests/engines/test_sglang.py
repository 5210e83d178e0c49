import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)
def test_the_sglang_back_end():
    """In a process of its own, since SGLang replaces some of Transformers' classes on import."""
    cases = Path(__file__).with_name("sglang_cases.py")
    run = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", cases], check=False)
    assert run.returncode == 0
