import re

import pytest

from attnd import compat
from servers import ROOT

pytestmark = pytest.mark.also_embedded


def run_snippets(page):
    """Returns the names that they define."""
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(snippets), names)
    return names


def test_the_snippets_of_the_python_manual_run(client, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    run_snippets("docs/python.md")["client"].close()


def test_the_snippets_of_the_compat_manual_run(client, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    try:
        run_snippets("docs/compat.md")["client"].close()
    finally:
        compat.set_client(None)
        compat.get_client().close()


def test_the_snippets_of_the_diffusers_manual_run(client, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    run_snippets("docs/diffusers.md")["client"].close()


def test_the_snippets_of_the_embedded_manual_run(device, monkeypatch):
    monkeypatch.setenv("ATTND_DEVICE", device)
    run_snippets("docs/embedded.md")["client"].close()


def test_the_snippet_of_the_tiers_page_runs():
    assert run_snippets("docs/tiers.md")["session"].length(0) == 100


def test_the_snippet_of_the_prefixes_page_runs():
    assert run_snippets("docs/prefixes.md")["session"].length(0) == 3


def test_the_snippet_of_the_readme_runs(client, monkeypatch, capsys):
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    run_snippets("README.md")["client"].close()
    shapes = [f"torch.Size([1, {tokens}, 8, 64])" for tokens in (100, 1, 1)]
    assert capsys.readouterr().out.splitlines() == shapes


def test_the_snippets_of_the_caches_page_run(client, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", client.address)
    assert run_snippets("docs/caches.md")["session"].length(0) == 10
