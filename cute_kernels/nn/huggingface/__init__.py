"""Hugging Face transformers' models on our kernels. Importing this imports transformers.

    model = enable(AutoModelForCausalLM.from_pretrained(name))  # our attention, on an e4m3 cache

Start at switch.py. Every model gets mask.py. A grouped-query layer then gets attention.py and
cache.py, and an MLA layer mla.py and latent_cache.py. sparse_mla.py and indexed_cache.py add an
indexer to those two.
"""

from cute_kernels.nn.huggingface.attention import NAME, attention_forward
from cute_kernels.nn.huggingface.switch import enable, register

__all__ = ["NAME", "attention_forward", "enable", "register"]
