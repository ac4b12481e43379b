"""A chat service with continuous batching: users join and leave one batch between tokens.

    python examples/chat.py &
    curl -N localhost:8000 -d 'Why is the sky blue?'

The system prompt goes through the model once. attnd keeps it, and every user's session shares its
pages, in this process or another.
"""

import argparse
import itertools
import queue
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch

import attnd
from attnd.transformers import ServerCache
from generate import MODELS, load

SYSTEM = "You are a patient teacher. Answer in a few plain sentences."
MOST_QUESTION_BYTES = 4096


@dataclass
class Request:
    prompt: list[int]
    most_tokens: int
    tokens: list[int] = field(default_factory=list)
    stream: queue.SimpleQueue[int | None] = field(default_factory=queue.SimpleQueue)


def common_start(first: list[int], second: list[int]) -> list[int]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [token for token, _ in pairs]


class Chat:
    """Any thread may `ask`, and one must `step`."""

    def __init__(
        self, cache: ServerCache, model: Any, tokenizer: Any, system: str, most_rows: int
    ) -> None:
        self._batch, self._model, self._tokenizer = cache, model, tokenizer
        self._system, self._most_rows = {"role": "system", "content": system}, most_rows
        self._waiting: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._rows: list[Request] = []
        self._shared = common_start(self._encode("a"), self._encode("?"))  # By any two prompts.

    def ask(self, question: str, most_tokens: int) -> Request:
        self._waiting.put(request := Request(self._encode(question), most_tokens))
        return request

    def words(self, request: Request) -> Iterator[str]:
        tokens, sent = [], 0
        while (token := request.stream.get()) is not None:
            tokens.append(token)
            # The last character's bytes may not all have come.
            text = self._tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            yield text[sent:]
            sent = len(text)

    def step(self) -> None:
        """Gives every user a token. With no user, it waits for one."""
        if self._rows:
            tokens = self._next_tokens(self._batch, [row.tokens[-1:] for row in self._rows])
            for row, token in zip(self._rows, tokens, strict=True):
                self._send(row, token)
        while not self._rows or (len(self._rows) < self._most_rows and not self._waiting.empty()):
            self._admit(self._waiting.get())
        self._batch.leave(at for at, row in enumerate(self._rows) if self._is_done(row))
        self._rows = [row for row in self._rows if not self._is_done(row)]

    def _admit(self, request: Request) -> None:
        own, prompt = self._batch.new(), request.prompt
        # A question that starts with a space may change the last of the shared tokens.
        shared = len(common_start(self._shared, prompt))
        if (held := own.find_prefix(torch.tensor([prompt]))) < shared:
            self._next_tokens(own, [prompt[held:shared]])
            own.keep_prefix()
        self._send(request, *self._next_tokens(own, [prompt[own.get_seq_length() :]]))
        self._batch.join(own)
        self._rows.append(request)

    def _send(self, request: Request, token: int) -> None:
        request.tokens.append(token)
        request.stream.put(token)
        if self._is_done(request):
            request.stream.put(None)

    def _is_done(self, request: Request) -> bool:
        tokens = request.tokens
        return len(tokens) == request.most_tokens or tokens[-1] == self._tokenizer.eos_token_id

    def _encode(self, question: str) -> list[int]:
        messages = [self._system, {"role": "user", "content": question}]
        encoded = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return list(encoded["input_ids"])

    @torch.no_grad()
    def _next_tokens(self, cache: ServerCache, ids: list[list[int]]) -> list[int]:
        inputs = cache.inputs_for(torch.tensor(ids, device=self._model.device))
        return list(self._model(**inputs, logits_to_keep=1).logits[:, -1].argmax(1).tolist())


def http_server(chat: Chat, port: int, most_tokens: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            size = self.headers.get("Content-Length", "")
            if not size.isdecimal() or int(size) > MOST_QUESTION_BYTES:
                problem = f"Send a question of at most {MOST_QUESTION_BYTES} bytes"
                self.send_error(HTTPStatus.BAD_REQUEST, problem)
                return
            request = chat.ask(self.rfile.read(int(size)).decode(errors="replace"), most_tokens)
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            for words in chat.words(request):
                self.wfile.write(words.encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--address", help="attnd's. default: $ATTND_ADDRESS, or 127.0.0.1:8471")
    parser.add_argument("--model", default=MODELS[0], help="one that has a chat template")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--rows", type=int, default=64, help="the most users in the batch")
    args = parser.parse_args()
    if min(args.tokens, args.rows) < 1:
        parser.error("--tokens and --rows must be at least 1")
    model, tokenizer = load([args.model])
    try:
        with attnd.connect(args.address) as client, ServerCache(client, model) as cache:
            chat = Chat(cache, model, tokenizer, SYSTEM, args.rows)
            front = http_server(chat, args.port, args.tokens)
            threading.Thread(target=front.serve_forever, daemon=True).start()
            print(f"Listening on 127.0.0.1:{front.server_port}", flush=True)
            while True:
                chat.step()
    except attnd.AttndError as problem:
        sys.exit(str(problem))


if __name__ == "__main__":
    main()
