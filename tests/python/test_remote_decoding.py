"""A server cache's steps of one token, which after the first are sent without being described."""

import contextlib
import os
import threading
from unittest import mock

import pytest
import torch

import attnd
from attnd._remote import _router
from attnd.transformers import ServerCache
from interrupts import interrupted_everywhere
from proxies import relay
from test_recovery import unanswered
from test_transformers_decoding import on, one_by_one, run
from tiny_models import assert_close, build, prompts


@contextlib.contextmanager
def decoding(client, device="cpu", tokens=12):
    """Yields a cache that has taken 7 tokens, and what checks that it goes on to a later one."""
    model, inputs = build().to(device), on(device, prompts(tokens, tokens - 3))
    with torch.no_grad():
        want = model(**inputs).logits
        with ServerCache(client, model) as cache:
            run(model, inputs, cache, 0, 4)
            one_by_one(model, inputs, cache, 4, 7)

            def advance(count=1):
                at = cache.get_seq_length()
                got = one_by_one(model, inputs, cache, at, at + count)
                assert_close(got, want[:, at : at + count])

            yield cache, advance


@pytest.mark.parametrize("path", ["inline", "cuda_ipc"])
def test_they_skip_the_batchs_step_and_the_handles_follow_them(address, device, path):
    with attnd.connect(address, path=path) as client, decoding(client, device) as (cache, advance):
        cache.paths.clear()
        with mock.patch.object(attnd.Batch, "step", side_effect=AssertionError):
            advance(3)
        taken = "local_socket" if (path, device) == ("cuda_ipc", "cpu") else path
        assert cache.paths == {taken: 2 * 3}
        assert [x.length(1) for x in cache.sessions] == [x.info().tokens for x in cache.sessions]
        cache.sessions[0].fork().delete()  # This names each layer's version.
        cache.crop(-2)
        advance(4)


def test_one_whose_reply_is_lost_is_retried(address):
    with (
        relay(address) as proxy,
        attnd.connect(proxy.address, path="inline") as client,
        decoding(client) as (cache, advance),
    ):
        proxy.lose.append("StreamSteps")
        advance(3)
        assert (proxy.lose, cache.sessions[0].info().tokens) == ([], 10)


def test_nothing_builds_on_one_that_got_no_answer(client):
    with decoding(client) as (cache, advance):
        with unanswered(_router, "compute"):
            advance()
        with pytest.raises(attnd.FailedPreconditionError, match="got no answer"):
            cache.sessions[0].fork()
        advance(4)


def test_a_pass_that_is_interrupted_anywhere_can_run_again(client):
    with decoding(client, tokens=1000) as (cache, advance):
        for _ in interrupted_everywhere(advance, every=29):
            advance(2)
        assert cache.get_seq_length() > 50


def test_another_thread_cannot_change_the_layer_during_one(client):
    compute, refusals = _router.compute, []

    def meddle():
        with pytest.raises(attnd.FailedPreconditionError) as refusal:
            cache.sessions[0].truncate(2)
        refusals.append(refusal.value.reason)

    async def meddled_with(*arguments):
        if not refusals:
            (thread := threading.Thread(target=meddle)).start()
            thread.join()
        return await compute(*arguments)

    with decoding(client) as (cache, advance), mock.patch.object(_router, "compute", meddled_with):
        advance(3)
    assert refusals == ["LAYER_BUSY"]


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_is_another_writer(client):
    with decoding(client) as (_, advance):
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                advance()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(attnd.FailedPreconditionError):
            advance()
