"""The one reader of a Hugging Face config.json.

It gives each field the meaning and default that transformers does, and does not import that.
"""

from cute_kernels.models.indexer import IndexerKind
from cute_kernels.models.kinds import GqaKind, Kind, MlaKind
from cute_kernels.models.model import Model, read_json
from cute_kernels.models.rotary import Rotary
from cute_kernels.models.v4 import V4Kind

__all__ = ["GqaKind", "IndexerKind", "Kind", "MlaKind", "Model", "Rotary", "V4Kind", "read_json"]
