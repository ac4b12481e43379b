"""docs/deployment.md, as far as it can be followed with no engine and no cluster."""

import functools
import re
import subprocess

import yaml

from chart import CHART
from servers import ROOT

PAGE = (ROOT / "docs/deployment.md").read_text()


def test_its_commands_find_their_files_and_values():
    commands = re.findall("^(?:helm|docker compose) .*", PAGE, re.MULTILINE)
    assert commands
    for command in commands:
        command = re.sub("^docker compose (.*) up -d", r"docker-compose \1 config", command)
        command = re.sub("^helm (install|upgrade)", "helm template", command)
        command = command.replace("--reuse-values", "--set image.repository=attnd")
        subprocess.run(command.split(), cwd=ROOT, check=True)


def test_its_defaults_are_the_charts():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    rows = re.findall(r"^\| `([a-z][\w.]*)` \| `(.*?)` \|", PAGE, re.MULTILINE)
    assert rows
    for name, default in rows:
        assert functools.reduce(dict.get, name.split("."), values) == yaml.safe_load(default), name


def test_it_lists_every_alert():
    alerts = re.findall(r"alert: (\w+)", (CHART / "files/alerts.yaml").read_text())
    assert sorted(re.findall(r"`(Attnd\w+)`", PAGE)) == sorted(alerts)
