"""Runs the manual's examples."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", ["Paris"]),
        ("docs/long-context.md", ["4172", "14, 15,"]),
        (
            "docs/recipes.md",
            [
                "Paris",
                "Ada",
                "True None",
                "False left the call",
                "nine",
                "four",
                "north pier",
                "4, 5, 6 |",
                "Likeliest: Jupiter",
                "4-bit",
            ],
        ),
    ],
)
def test_the_examples_run(page, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()
