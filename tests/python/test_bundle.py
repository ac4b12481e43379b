import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import attnd
from oracle import check, qkv
from servers import BIN, ROOT, serve

pytestmark = pytest.mark.skipif(not shutil.which("patchelf"), reason="there is no patchelf")
FROM_HOST = {"libc", "libm", "libmvec", "libdl", "libpthread", "libresolv", "librt"}
FROM_HOST |= {"libgcc_s", "libstdc++"}
PACKAGE = ROOT / "client/python/attnd"


def bundle(*arguments, source=BIN):
    command = [ROOT / "scripts/bundle", *arguments]
    environment = os.environ | {"ATTND_BIN": str(source)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "built").mkdir()
    for name, target in {"attnd": "attnd", "attnctl": "attnctl", "extra": "attnctl"}.items():
        (folder / "built" / name).symlink_to(BIN / target)
    done = bundle(folder / "made", "extra", source=folder / "built")
    assert done.returncode == 0, done.stderr
    return (folder / "made").rename(folder / "moved here")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new virtual environment, with the two wheels that pip makes from a git URL."""
    if not shutil.which("git"):
        pytest.skip("there is no git")
    source, folder = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("venv")
    # The working tree, which may be ahead of its last commit. .gitignore keeps the stubs out.
    for name in ("client/python", "packaging", "proto", "scripts"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("CMakeLists.txt", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in ("init -q", "add .", "commit -qm test"):
        subprocess.run([*git, *command.split()], cwd=source, check=True)

    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    url = f"git+{source.as_uri()}"
    command = [*pip, "install", "--no-compile", url, f"{url}#subdirectory=packaging/server"]
    environment = os.environ | {"PYTHONPATH": "", "ATTND_BIN": str(BIN)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if "No matching distribution found for hatchling" in done.stderr:
        pytest.skip("pip can't download packages")
    assert done.returncode == 0, done.stderr
    shutil.rmtree(source)
    return folder


@pytest.mark.parametrize("name", ["attnd", "attnctl", "extra"])
def test_a_moved_bundle_loads_its_own_libraries(moved, name):
    listing = subprocess.check_output(["ldd", moved / "bin" / name], text=True)
    assert "not found" not in listing
    paths = dict(re.findall(r"(\S+?)\.so\S* => (.+) \(0x", listing))
    own = {name for name, path in paths.items() if Path(path).parent.samefile(moved / "lib")}
    assert "libgrpc++" in own
    assert own == paths.keys() - FROM_HOST


def test_a_moved_bundle_serves(moved, device):
    with serve(binary=moved / "bin/attnd", device=device) as address:
        with attnd.connect(address) as client:
            q, k, v = qkv(9)
            check(client.forward(attnd.Dense(causal=True), q, k, v), q, k, v)
        command = [moved / "bin/attnctl", "info", "--address", address]
        assert device in subprocess.check_output(command, text=True)


def test_a_missing_binary_is_named_and_nothing_is_written(tmp_path):
    done = bundle(tmp_path / "out", "absent")
    assert done.returncode == 1
    assert "has no absent" in done.stderr
    assert not (tmp_path / "out").exists()


def test_the_wheel_has_every_module_and_its_types(installed):
    def files(package):
        found = (x for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc")
        return {str(x.relative_to(package)) for x in found}

    (package,) = installed.glob("lib/*/site-packages/attnd")
    assert files(package) == files(PACKAGE)
    assert files(package) >= {"py.typed", "v1/tensor_pb2.py", "v1/tensor_pb2.pyi"}


def test_the_wheels_stream_tokens_with_numpy_alone(installed, device):
    names = {x.name.partition("-")[0] for x in installed.glob("lib/*/site-packages/*.dist-info")}
    assert names == {"attnd", "attnd_server", "grpcio", "numpy", "protobuf", "typing_extensions"}
    script = shutil.copy(ROOT / "tests/python/numpy_stream.py", installed)

    def stream(address):
        variables = {"ATTND_ADDRESS": address, "ATTND_DEVICE": device}
        command = [installed / "bin/python", "-I", script]
        return subprocess.check_output(command, cwd=installed, env=variables, text=True)

    with serve(binary=installed / "bin/attnd", device=device) as address:
        tokens = stream(address)
        command = [installed / "bin/attnctl", "info", "--address", address]
        assert device in subprocess.check_output(command, text=True)
    assert len(set(tokens.split())) > 10
    assert stream("embedded") == tokens
