"""Computes a Hugging Face model's attention in the server, and keeps its cache there.

with ServerCache(client, model) as cache:
    model.generate(**inputs, **cache.as_kwargs())

with ServerAttention(client, model):
    model(**inputs, labels=labels).loss.backward()
"""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ModuleNotFoundError as missing:
    missing.msg += ". attnd.transformers needs the package's extra `transformers`."
    raise

from attnd.transformers import _binding, _softmax
from attnd.transformers.attention import ServerAttention
from attnd.transformers.cache import ServerCache

__all__ = ["ServerAttention", "ServerCache"]

AttentionInterface.register(_binding.IMPLEMENTATION, _softmax.attention)
AttentionMaskInterface.register(_binding.IMPLEMENTATION, _softmax.mask)
