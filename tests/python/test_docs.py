import re

import pytest

import generate
from servers import ROOT


def test_the_snippets_of_the_python_manual_run(client, pretrained, monkeypatch, capsys):
    if pretrained[0].name_or_path != generate.MODELS[0]:
        pytest.skip(f"{generate.MODELS[0]} could not be downloaded")
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(snippets), names)
    names["client"].close()
    assert "The capital of France is Paris" in capsys.readouterr().out
