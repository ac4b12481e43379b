"""How far an int8 cache moves a real model's next-token distributions, through ServerCache.

It fails unless their mean KL divergence from the exact model's is under 0.0006.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnd
from attnd.transformers import ServerCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 0.0006


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="embedded")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokens = AutoTokenizer.from_pretrained(MODEL)(args.text.read_text("utf-8")[3000:12000])
    ids = torch.tensor(tokens.input_ids[:1536]).view(2, 768)
    exact = model(ids, use_cache=False).logits.log_softmax(-1)
    with (
        attnd.connect(args.address) as client,
        ServerCache(client, model, cache_dtype="int8") as cache,
    ):
        rounded = model(ids, **cache.as_kwargs()).logits.log_softmax(-1)
    divergence = float((exact.exp() * (exact - rounded)).sum(-1).mean())
    print(f"KL {divergence:.5f}, and the target is under {TARGET}")
    return 0 if divergence < TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
