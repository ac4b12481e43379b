import os
import subprocess
import sys

import pytest
import torch

import attnd
from attnd import compat

# Threads race to connect, and then a child is forked while the lock is held.
PROGRAM = """
import concurrent.futures, os, torch
from attnd import compat

def attend():
    x = torch.ones(1, 1, 2, 4)
    return compat.scaled_dot_product_attention(x, x, x).equal(x)

assert compat._client._default is None
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    assert len(set(pool.map(lambda _: compat.get_client(), range(8)))) == 1
assert attend()
with compat._client._connecting:
    if (child := os.fork()) == 0:
        os._exit(0 if attend() else 1)
assert os.waitpid(child, 0)[1] == 0
compat.get_client().close()
assert attend()
"""


@pytest.mark.also_embedded
def test_the_default_client_is_made_once_and_outlives_a_fork_and_a_close(address):
    # A child can't embed an engine on a GPU that its parent has used.
    environment = os.environ | {"ATTND_ADDRESS": address, "ATTND_DEVICE": "cpu"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True, timeout=120)


def test_a_chosen_client_is_used_until_it_is_unset(address, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", address)
    x = torch.ones(1, 1, 2, 4)
    with attnd.connect(address) as chosen:
        compat.set_client(chosen)
    try:
        with pytest.raises(ValueError, match="is closed"):
            compat.flash_attn_func(x, x, x)
    finally:
        compat.set_client(None)
    with compat.get_client():
        assert compat.flash_attn_func(x, x, x).equal(x)
    with pytest.raises(TypeError, match=r"what attnd\.connect returns"):
        compat.set_client(address)
