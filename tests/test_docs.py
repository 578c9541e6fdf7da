"""Runs the manual's examples, and checks its links and its promises."""

import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import torch
import typer

import cachekit
from cachekit.batching.batcher import Request
from cachekit.cli.app import app
from cachekit.patching.patch import Patch
from cachekit.versions import SUPPORTED

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/guide/*.md"))], ids=lambda page: page.stem
)
def test_the_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    examples, names = EXAMPLE.findall(page.read_text()), {}
    assert any(shown for _, shown in examples)
    try:
        for code, shown in examples:
            with torch.enable_grad():  # as in a reader's program
                exec(code, names)
            assert capsys.readouterr().out == shown, code
    finally:
        cachekit.unpatch()


def test_the_commands_in_the_manual_have_only_options_that_exist():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for line in re.findall(r"(?:^|`)cachekit (\w+ [^`\n]*)", page.read_text(), re.M)]
    given = [shlex.split(line.partition(" -- ")[0]) for line in lines if line.split()[0] in commands and "--" in line]
    assert len(given) > 10
    for name, *words in given:
        known = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, (name, words)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors(path)), f"{page.name} links to {target}#{anchor}"


def test_every_public_name_has_a_docstring_and_a_place_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name in cachekit.__all__:
        assert getattr(cachekit, name).__doc__ and f"### `{name}`" in reference, name
    for owner in (cachekit.Batcher, cachekit.DecodeState, cachekit.PrefixCache, Patch, Request):
        for name, member in vars(owner).items():
            if not name.startswith("_"):
                assert (doc := inspect.getdoc(member)), f"{owner.__name__}.{name}"
                assert f"`.{name}" in reference or doc.startswith("For cachekit's own use"), f"{owner.__name__}.{name}"


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()


def test_the_versions_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"transformers{SUPPORTED}" in project["dependencies"]
    assert f"\n## {project['version']}\n" in (ROOT / "CHANGELOG.md").read_text()
