"""attnd's programs in bin/, and in lib/ libattnd.so with the shared libraries that they need."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def attnd() -> NoReturn:
    _become("attnd")


def attnctl() -> NoReturn:
    _become("attnctl")


def _become(name: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])
