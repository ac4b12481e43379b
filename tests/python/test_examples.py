import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnd.v1
import generate
import video
from servers import ROOT


def run(example, address, *arguments, **environment):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    environment = os.environ | {"ATTND_ADDRESS": address} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_the_plain_client_needs_only_the_stubs(client, tmp_path):
    shutil.copytree(Path(attnd.v1.__file__).parent, tmp_path / "attnd/v1")
    (tmp_path / "attnd/__init__.py").touch()
    done = run(
        "plain_stubs.py", client.address, PYTHONPATH=str(tmp_path), no_grpc_proxy="127.0.0.1"
    )
    assert (done.returncode, done.stdout) == (0, "2.0 10.0\n3.0 15.0\n4.0 30.0\n"), done.stderr
    assert len((ROOT / "examples/plain_stubs.py").read_text().splitlines()) < 40


def test_the_video_schedule():
    first, *ratios = video.keep_ratios(7)
    frames = torch.arange(6, 22, 3).double()
    ratios = torch.tensor(ratios, dtype=torch.float64)
    assert first == 1
    assert (ratios @ frames / frames.sum()).item() == pytest.approx(0.12)
    assert ((ratios - 0.02) * frames.sqrt()).std() < 1e-12
    assert video.keep_ratios(1) == [1]


def test_the_video_loop_agrees_with_a_stateless_call(client):
    done = run("video.py", client.address, "--layers", "2", "--passes", "2", "--check")
    assert done.returncode == 0, done.stderr
    for words in ("chunk 7/7", "28 steps in", "round trip", "differs from a stateless call"):
        assert words in done.stdout
    assert f"its path was {client.path}" in done.stdout


@pytest.mark.parametrize("wrong", [1.02, torch.nan])
def test_the_video_check_fails_on_a_wrong_result(wrong):
    with pytest.raises(SystemExit, match="over the tolerance"):
        video.compare(torch.full([9], wrong), torch.ones(9))


def test_generation_prints_the_local_text_and_its_times(client, pretrained):
    model, tokenizer = pretrained
    inputs = generate.tokenize(tokenizer, generate.PROMPT)
    text = tokenizer.decode(model.generate(**inputs, do_sample=False, max_new_tokens=8)[0, -8:])
    done = run("generate.py", client.address, "--tokens", "8")
    assert done.returncode == 0, done.stderr
    assert text in done.stdout
    assert " by local_socket" in done.stdout
    assert re.search(r"^8 tokens in .* tokens/s", done.stdout, re.MULTILINE)
    assert re.search(r"^kernel( +\d+\.\d+){3}$", done.stdout, re.MULTILINE)


def test_an_example_without_a_server_says_so_in_a_line(tmp_path):
    done = run("video.py", f"unix:{tmp_path}/s")
    assert done.returncode == 1
    assert "Is attnd running there?" in done.stderr
    assert "Traceback" not in done.stderr
