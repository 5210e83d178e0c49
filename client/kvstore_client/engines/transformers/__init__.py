"""`generate` for Hugging Face Transformers, from the longest stored prefix.

See docs/transformers.md.
"""

from kvstore_client.engines.transformers.model import StoredModel, Usage
from kvstore_client.engines.transformers.unsupported import UnsupportedModelError

__all__ = ["StoredModel", "UnsupportedModelError", "Usage"]
