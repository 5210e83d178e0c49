"""`generate` for Hugging Face Transformers, from the longest stored prefix.

See docs/transformers.md, and docs/attention.md for `AttendingModel`.
"""

from kvstore_client.engines.transformers.attending import AttendingModel
from kvstore_client.engines.transformers.model import StoredModel, Usage
from kvstore_client.engines.transformers.unsupported import UnsupportedModelError

__all__ = ["AttendingModel", "StoredModel", "UnsupportedModelError", "Usage"]
