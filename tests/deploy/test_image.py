"""The image's sources, its health check, and its token under Compose."""

import json
import os
import re
import shutil
import subprocess

import pytest

from cluster import TOKEN, certify
from servers import BIN, ROOT, run


def check(variables):
    environment = variables | {"PATH": f"{BIN}:{os.defpath}"}
    command = [ROOT / "deploy/image/healthcheck"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_build_configures_with_only_what_dockerignore_lets_in(tmp_path):
    for name in re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run(["cmake", "--preset", "dist", "-DATTND_CUDA=OFF"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("guarded", [False, True])
def test_the_check_passes_only_while_the_server_runs(tmp_path, guarded):
    variables = {"ATTND_LISTEN": f"127.0.0.1:0,unix:{tmp_path}/socket", "ATTND_METRICS": "off"}
    variables |= {"ATTND_DEVICE": "cpu", "ATTND_POOL_BYTES": "64MiB"}
    if guarded:
        (tmp_path / "tokens").write_text(f"\ufeff# Ours\r\n\r\n  {TOKEN}\tname=ours \r\n")
        certify(tmp_path / "cert", tmp_path / "key")
        files = {"TOKEN_FILE": "tokens", "TLS_CERT": "cert", "TLS_KEY": "key"}
        files["TLS_CLIENT_CA"] = "cert"
        variables |= {f"ATTND_{name}": str(tmp_path / file) for name, file in files.items()}
    with run([BIN / "attnd"], variables):
        done = check(variables)
        assert done.returncode == 0, done.stderr
    assert "No attnd server answers" in check(variables).stderr


def test_compose_lets_the_images_user_read_the_token():
    command = ["docker-compose", "-f", "deploy/compose/compose.yaml", "config", "--format", "json"]
    service = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]["attnd"]
    (secret,) = service["secrets"]
    assert secret["mode"] in ("0444", 0o444)
    assert service["environment"]["ATTND_TOKEN_FILE"] == f"/run/secrets/{secret['source']}"


def test_compose_keeps_the_images_state_folder_in_a_volume():
    (folder,) = re.findall(r"ATTND_STATE_DIR=(\S+)", (ROOT / "Dockerfile").read_text())
    assert f"-m 700 {folder}\n" in (ROOT / "deploy/image/add-user").read_text()
    assert f'"state:{folder}"' in (ROOT / "deploy/compose/compose.yaml").read_text()


def test_the_check_says_what_it_needs():
    done = check({"ATTND_LISTEN": "127.0.0.1:0"})
    assert done.returncode == 1
    assert "Add unix:" in done.stderr
