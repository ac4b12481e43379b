"""The build hook that compiles attnd, and puts its bundle in the wheel.

With ATTND_BIN it takes the programs from that folder, and compiles nothing.
"""

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ProgramHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        checkout = Path(self.root).parents[1]
        binaries = os.environ.get("ATTND_BIN") or _compile(checkout)
        self._bundle = tempfile.TemporaryDirectory()
        command: list[str | Path] = [checkout / "scripts/bundle", self._bundle.name]
        subprocess.run(command, env=os.environ | {"ATTND_BIN": binaries}, check=True)

        build_data["force_include"][self._bundle.name] = "attnd_server"
        build_data["pure_python"] = False
        glibc = platform.libc_ver()[1].replace(".", "_")
        build_data["tag"] = f"py3-none-manylinux_{glibc}_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._bundle.cleanup()


def _compile(checkout: Path) -> str:
    """Returns the folder of the programs."""
    build = str(checkout / "build/wheel")
    settings = ["ATTND_CUDA", "ATTND_CUDA_ARCHITECTURES"]
    options = [f"-D{name}={os.environ[name]}" for name in settings if name in os.environ]
    configure = ["--preset", "release", "-B", build, "-DATTND_BUILD_TESTS=OFF", *options]
    subprocess.run(["cmake", *configure], cwd=checkout, check=True)
    subprocess.run(["cmake", "--build", build, "--target", "attnd", "attnctl"], check=True)
    return f"{build}/bin"
