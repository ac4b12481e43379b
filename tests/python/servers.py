"""Real attnd processes, from $ATTND_BIN or else build/release/bin."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("ATTND_BIN", ROOT / "build/release/bin")).resolve()
LIBRARY = BIN.parent / "lib/libattnd.so"


class StartError(Exception):
    pass


def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.stdout.startswith("GPU")


@contextlib.contextmanager
def serve(*flags, **options):
    """Yields the server's address, and checks that it then exits cleanly."""
    with launch(*flags, **options) as (process, address):
        yield address
    assert process.returncode == 0


def launch(*flags, device="cpu", pool="256MiB", listen="127.0.0.1:0", binary=BIN / "attnd"):
    """As `run`, with flags that suit a test."""
    if not binary.exists():
        raise StartError(f"There is no {binary}. Run scripts/test, or set ATTND_BIN.")
    command = [binary, "--listen", listen, "--metrics", "off", "--device", device]
    return run([*command, "--pool-bytes", pool, *flags])


@contextlib.contextmanager
def run(command, env=None):
    """Yields the server's process and address, and then sends it SIGTERM if it still runs."""
    with (
        tempfile.TemporaryDirectory() as state,  # Or the server would use the home folder.
        subprocess.Popen(
            command,
            env=(os.environ if env is None else env) | {"XDG_STATE_HOME": state},
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            yield process, _await_address(process)
        finally:
            process.terminate()
            try:
                process.wait(timeout=60)
            finally:
                process.kill()


def _await_address(process):
    address = None
    for line in process.stdout:
        if line.startswith("attnd: listening on "):
            address = line.split()[-1]
        elif line.startswith("attnd: ready"):
            return address
    raise StartError(f"attnd exited with {process.wait()}. Its stderr says why.")
