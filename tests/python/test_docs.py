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


def test_the_snippet_of_the_readme_runs(client, monkeypatch, capsys):
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    names["client"].close()
    shapes = [f"torch.Size([1, {tokens}, 8, 64])" for tokens in (100, 1, 1)]
    assert capsys.readouterr().out.splitlines() == shapes
