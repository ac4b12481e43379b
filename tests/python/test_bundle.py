import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import attnd
from oracle import check, qkv
from servers import BIN, ROOT, serve

pytestmark = pytest.mark.skipif(not shutil.which("patchelf"), reason="there is no patchelf")
FROM_HOST = {"libc", "libm", "libmvec", "libdl", "libpthread", "libresolv", "librt"}
FROM_HOST |= {"libgcc_s", "libstdc++"}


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
