"""Streams text from a Hugging Face model whose KV cache and attention are in an attnd server."""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.utils import logging

import attnd
from attnd.transformers import ServerCache

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PROMPT = "Tell me a story about a lighthouse keeper."


def load(names: list[str]) -> tuple[Any, Any]:
    """The first of these models that can be had, and its tokenizer."""
    for name in names:
        try:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            return model, AutoTokenizer.from_pretrained(name)
        except OSError as problem:
            print(f"Can't load {name}: {problem}", file=sys.stderr)
    sys.exit("No model could be loaded. Name a model or a folder with --model.")


def tokenize(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def run(client: attnd.Client, args: argparse.Namespace) -> None:
    model, tokenizer = load([args.model] if args.model else MODELS)
    inputs = tokenize(tokenizer, args.prompt)
    server = client.info()
    print(f"{model.name_or_path}, attending on {server.device} ({server.device_name})")
    print(f"\n> {args.prompt}\n")

    times: list[attnd.StageTimes] = []
    with ServerCache(client, model, on_step=times.append) as cache:
        started = time.perf_counter()
        output = model.generate(
            **inputs,
            **cache.as_kwargs(),
            do_sample=False,
            max_new_tokens=args.tokens,
            pad_token_id=tokenizer.eos_token_id,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
        seconds = time.perf_counter() - started
        held = cache.sessions[0].info()

    tokens = output.shape[1] - inputs["input_ids"].shape[1]
    print(f"\nThe server held {held.tokens} tokens in {held.pool_bytes / 2**20:.1f} MiB.")
    paths = ", ".join(f"{count} by {path}" for path, count in cache.paths.items())
    print(f"It took {len(times)} steps, one for each layer and token: {paths}.")
    print(f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens/s\n")
    print(attnd.format_times(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="default: $ATTND_ADDRESS, or 127.0.0.1:8471")
    parser.add_argument("--model", help=f"default: {' or else '.join(MODELS)}")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    args = parser.parse_args()
    if args.tokens < 1 or not args.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")
    logging.disable_progress_bar()
    try:
        with attnd.connect(args.address) as client:
            run(client, args)
    except attnd.AttndError as problem:
        sys.exit(str(problem))


if __name__ == "__main__":
    main()
