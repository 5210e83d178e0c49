"""`generate` for Hugging Face Transformers, from the longest stored prefix.

See docs/transformers.md.
"""

from kvstore_client.engines.transformers.limits import UnsupportedModelError
from kvstore_client.engines.transformers.model import StoredModel, Usage

__all__ = ["StoredModel", "UnsupportedModelError", "Usage"]
