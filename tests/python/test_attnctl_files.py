"""`attnctl run` over files that NumPy, safetensors and PyTorch really save."""

import io
import json
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import attnd
from servers import BIN, ROOT

CAUSAL = attnd.Dense(causal=True)
DELTA = attnd.DeltaRule(normalize_qk=True)
SPARSE = attnd.BlockSparse(block_size=4)
JSON = {
    CAUSAL: {"dense": {"causal": True}},
    DELTA: {"delta_rule": {"normalize_qk": True}},
    SPARSE: {"block_sparse": {"block_size": 4}},
}


def randn(*shape):
    return torch.randn(shape).numpy()


@pytest.fixture
def qkv():
    return {"q": randn(2, 7, 4, 8), "k": randn(2, 7, 2, 8), "v": randn(2, 7, 2, 5)}


@pytest.fixture
def attnctl(client, tmp_path, monkeypatch):
    """Runs it in an empty folder. Returns the output, or else checks for an error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, op=CAUSAL, output="out.npz", error=None, warning=""):
        command = [BIN / "attnctl", "run", "--address", client.address, "--output", output]
        command += ["--op", json.dumps(JSON[op]), "--input", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        if error:
            assert done.returncode == 1
            assert re.search(error, done.stderr), done.stderr
            assert not Path(output).exists()
            return None
        assert done.returncode == 0, done.stderr
        assert re.fullmatch(warning, done.stderr.strip()), done.stderr
        data = Path(output).read_bytes()
        Path(output).unlink()
        if output.endswith(".safetensors"):
            return safetensors.numpy.load(data)
        loaded = np.load(io.BytesIO(data))
        return loaded if output.endswith(".npy") else dict(loaded)

    return run


def savez(arrays, **more):
    np.savez("in.npz", **arrays | more)
    return "in.npz"


def save_compressed(arrays):
    np.savez_compressed("in.npz", **arrays)
    return ["in.npz"]


def save_zip64(arrays):
    """With the records of an archive over 4 GiB."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        np.savez("in.npz", **arrays)
    assert b"PK\6\6" in Path("in.npz").read_bytes()
    return ["in.npz"]


def save_piped(arrays):
    """A stream can't seek, so each member's size comes after it."""
    with (
        Path("in").open("wb") as file,
        subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=file) as cat,
    ):
        np.savez_compressed(cat.stdin, **arrays)
    return ["in"]


def save_npy(arrays):
    for (name, x), version in zip(arrays.items(), [(1, 0), (2, 0), (3, 0)], strict=True):
        with Path(f"{name}.npy").open("wb") as file:
            np.lib.format.write_array(file, x, version)
    return [f"{name}.npy" for name in arrays]


def save_mixed(arrays):
    Path("lr=0.1").mkdir()
    np.save("lr=0.1/query.npy", arrays["q"])
    np.savez("lr=0.1/in.npz", k=arrays["k"])
    np.savez("values.npz", arrays["v"])
    return ["q=lr=0.1/query.npy", "--input", "lr=0.1/in.npz", "--input", "v=values.npz"]


def save_safetensors(arrays):
    safetensors.numpy.save_file(arrays, "in.safetensors")
    return ["in.safetensors"]


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], name, strict=True)


def forward(client, op, arrays):
    extra = "state" if op == DELTA else "lse"
    result = client.forward(op, **arrays, **{f"return_{extra}": True})
    return {"out": result.out, extra: getattr(result, extra)}


@pytest.mark.parametrize(
    "save", [save_compressed, save_zip64, save_piped, save_npy, save_mixed, save_safetensors]
)
def test_each_container_gives_the_same_result(attnctl, client, qkv, save):
    doubles = {name: x.astype(np.float64) * np.pi for name, x in qkv.items()}
    want = forward(client, CAUSAL, {name: x.astype(np.float32) for name, x in doubles.items()})
    assert_same(attnctl(*save(doubles)), want)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
def test_byte_order_and_fortran_order_change_nothing(attnctl, client, qkv, dtype, order):
    saved = {name: x.astype(dtype, order=order) for name, x in qkv.items()}
    taken = np.float16 if dtype.endswith("2") else np.float32
    want = forward(client, CAUSAL, {name: x.astype(taken) for name, x in qkv.items()})
    assert_same(attnctl(savez(saved)), want)


def test_bfloat16_comes_back_as_it_went(attnctl, client, qkv):
    halves = {name: x.astype(ml_dtypes.bfloat16) for name, x in qkv.items()}
    got = attnctl(savez(halves, k=halves["k"].view("V2"), v=np.asfortranarray(halves["v"])))
    got["out"] = got["out"].view(ml_dtypes.bfloat16)
    assert_same(got, forward(client, CAUSAL, halves))


def test_the_outputs_name_picks_its_format(attnctl, client, qkv):
    want = forward(client, CAUSAL, qkv)
    assert_same(attnctl(savez(qkv), output="out.safetensors"), want)
    assert_same({"out": attnctl("in.npz", output="out.npy")}, {"out": want["out"]})
    attnctl("in.npz", output="out.pt", error="can't be in the format of torch.save")
    attnctl(savez(qkv, d_out=want["out"]), output="out.npy", error="ask for gradients")


@pytest.mark.parametrize("tokens", [0, 9000])
def test_archives_are_empty_or_span_megabytes(attnctl, client, tokens):
    arrays = {"q": randn(1, tokens, 1, 32), "k": randn(1, 2, 1, 32), "v": randn(1, 2, 1, 32)}
    got = attnctl(*save_compressed(arrays))
    assert_same(got, forward(client, CAUSAL, arrays))


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "u2", ">i4", "u4", "i8", ">i8", "u8"])
def test_indices_have_any_integer_type(attnctl, client, qkv, dtype):
    ranges = np.random.default_rng(0).integers(0 if "u" in dtype else -3, 9, (2, 7, 2, 2))
    want = forward(client, CAUSAL, qkv | {"key_ranges": ranges})
    assert_same(attnctl(savez(qkv, key_ranges=ranges.astype(dtype, order="F"))), want)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_a_block_map_is_bools_or_ones(attnctl, client, qkv, dtype):
    inputs = qkv | {"block_map": randn(2, 4, 2, 2) > 0, "block_sizes": np.array([3, 2])}
    files = save_safetensors(inputs | {"block_map": inputs["block_map"].astype(dtype)})
    assert_same(attnctl(*files, op=SPARSE), forward(client, SPARSE, inputs))


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("head_major", [True, False])
@pytest.mark.parametrize("case", ["ranges", "states", "packed states"])
def test_results_are_laid_out_as_the_inputs(attnctl, client, case, head_major, batched):
    def laid_out(arrays):
        arrays = dict(arrays)
        for name, x in arrays.items():
            if name == "cu_seqlens" or (name.endswith("state") and case == "packed states"):
                continue
            swap = head_major and not name.endswith(("state", "ranges"))
            arrays[name] = (x.swapaxes(1, 2) if swap else x)[slice(None) if batched else 0]
        return arrays

    rows = 2 if batched and case != "packed states" else 1
    op = CAUSAL if case == "ranges" else DELTA
    inputs = {name: randn(rows, 7, 3, 4) for name in "qkv"}
    if case == "ranges":
        inputs["key_ranges"] = np.tile([1, 5], (rows, 7, 1, 1))
    else:
        inputs |= {"g": -abs(randn(rows, 7, 3, 4)), "beta": abs(randn(rows, 7, 3)) / 4}
        inputs["initial_state"] = randn(rows if case == "states" else 2, 3, 4, 4)
    if case == "packed states":
        inputs["cu_seqlens"] = np.array([0, 2, 7])
    want = forward(client, op, inputs)
    given = {f"d_{name}": randn(*x.shape) for name, x in want.items()}
    gradients = client.backward(op, **inputs, **given)
    floats = [name for name, x in inputs.items() if x.dtype == np.float32]
    want |= {f"d_{name}": getattr(gradients, f"d_{name}") for name in floats}

    flags = ["--head-major"] * head_major
    got, want = attnctl(savez(laid_out(inputs | given)), *flags, op=op), laid_out(want)
    assert {name: x.shape for name, x in got.items()} == {name: x.shape for name, x in want.items()}
    for name in want:
        torch.testing.assert_close(got[name], want[name])
    if case == "states":
        streamed = attnctl(savez(laid_out(inputs)), *flags, "--chunks", "3,4", op=op)
        torch.testing.assert_close(streamed["out"], want["out"])


def test_a_valid_call_with_unlikely_heads_gets_a_warning(attnctl):
    x, warning = randn(1, 4, 65, 2), "attnctl: warning: k is read as 4 tokens of 65 heads.*"
    attnctl(savez(dict.fromkeys("qkv", x)), warning=warning + "Pass --head-major.")
    attnctl("in.npz", "--head-major")
    attnctl(savez(dict.fromkeys("qkv", x.swapaxes(1, 2))))
    attnctl("in.npz", "--head-major", warning=warning + "drop --head-major.")
    attnctl(savez(dict.fromkeys("qkv", x[:, :, :64])))


@pytest.mark.parametrize(
    ("more", "error"),
    [
        ({"q": {"a": 1}}, 'array "q" holds pickled Python objects'),
        ({"g": None}, 'array "g" holds pickled Python objects'),
        ({"q": np.zeros(2, [("a", "f4")])}, "has named fields"),
        ({"q": np.zeros(2, complex)}, 'has the dtype "c16"'),
        ({"q": np.zeros(2, ml_dtypes.float8_e4m3fn)}, 'has the dtype "V1"'),
        ({"q": np.array([np.inf, 1e39])}, r"holds 1e\+39, which doesn't fit float32"),
        ({"cu_seqlens": [0, 2**31]}, "holds 2147483648, which doesn't fit int32"),
        ({"cu_seqlens": [-(2**31) - 1]}, "holds -2147483649, which doesn't fit int32"),
        ({"cu_seqlens": np.uint64([2**64 - 1])}, "holds 18446744073709551615, which doesn't"),
        ({"cu_seqlens": [0.0, 7.0]}, "cu_seqlens is float64, but must hold integers"),
        ({"k": np.ones((2, 7, 2, 8), int)}, "k is int64, but must hold floats"),
        ({"k": np.ones((2, 7, 2, 8), np.uint16)}, "bits of bfloat16"),
        ({"block_map": [0, 3]}, "block_map holds 3"),
        ({"block_map": [0.5]}, "block_map is float64"),
        ({"arr_0": 1.0}, r'unknown tensor "arr_0". Name each, as in numpy.savez\(path, q=q'),
        ({"q": np.ones((7, 8))}, r"q has shape \[7, 8\]"),
        ({"q": np.ones((7, 4, 8))}, "k has shape .*, but q has no batch axis"),
        ({"q": np.ones((2, 4, 7, 8))}, r"head-major\? Pass --head-major"),
    ],
)
def test_a_wrong_array_is_named(attnctl, qkv, more, error):
    attnctl(savez(qkv, **more), error=error)


def test_a_wrong_file_is_named(attnctl, qkv):
    torch.save(qkv, "new.pt")
    attnctl("new.pt", error="new.pt: it was written by torch.save")
    torch.save(qkv, "old.pt", _use_new_zipfile_serialization=False)
    attnctl("old.pt", error="old.pt: it is a pickle")
    Path("in.pkl").write_bytes(pickle.dumps(qkv))
    attnctl("in.pkl", error="it is a pickle")
    np.savetxt("in.txt", qkv["q"][0, 0])
    attnctl("in.txt", error="not a .safetensors, .npz or .npy file")
    attnctl(os.devnull, error="it is empty")
    attnctl(savez({}), error="holds no tensors")
    with Path("q.npy").open("wb") as file:
        for x in qkv.values():
            np.save(file, x)
    attnctl("q.npy", error="Was more saved after it")

    attnctl("q=" + savez(qkv), error="holds 3 tensors, and NAME=FILE is for a file of one")
    attnctl("in.npz", "in.npz", error="and so does an earlier --input")
    attnctl("q=missing.npy", error="Cannot read missing.npy")
    attnctl(savez(qkv, q=qkv["q"][:, :6]), "--head-major", error="drop --head-major")
    damaged = bytearray(Path(savez(qkv)).read_bytes())
    damaged[500] ^= 1
    Path("in.npz").write_bytes(damaged)
    attnctl("in.npz", error=r'array "q" can\'t be unpacked \(CRC error\)')


@pytest.mark.parametrize("save", [save_compressed, save_npy, save_safetensors])
def test_a_file_cut_short_says_so(attnctl, qkv, save):
    files = save(qkv)
    for size in (Path(files[0]).stat().st_size - 1, 400, 20):
        os.truncate(files[0], size)
        attnctl(*files, error="cut short")


def test_the_manuals_commands_run(client, tmp_path):
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs/cli.md").read_text(), re.DOTALL)[1]
    path = os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"ATTND_ADDRESS": client.address, "PATH": path}
    subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, check=True)
    assert np.load(tmp_path / "out.npy").shape == (4, 128, 64)


@pytest.mark.parametrize("rows", [(2, 4, 7), (1, 1, 1)])
def test_a_bias_and_slopes_whole_in_chunks_and_backward(attnctl, client, qkv, rows):
    inputs = qkv | {"bias": randn(*rows, 7), "alibi_slopes": randn(2, 4)}
    want = client.forward(CAUSAL, **inputs).out
    np.testing.assert_array_equal(attnctl(savez(inputs))["out"], want)
    np.testing.assert_allclose(attnctl("in.npz", "--chunks", "4,0,3")["out"], want, atol=1e-5)
    d_bias = client.backward(CAUSAL, **inputs, d_out=want, return_d_bias=True).d_bias
    turned = {name: x.swapaxes(1, 2) for name, x in (qkv | {"d_out": want}).items()}
    np.testing.assert_array_equal(attnctl(savez(inputs | turned), "--head-major")["d_bias"], d_bias)
