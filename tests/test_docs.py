"""Runs the examples of the README and of every page in docs/, each page in an empty folder.

Python blocks share a namespace, and each `$ vaeber` line of a console block must succeed. A comment
before a block can name the modules it `needs`, or say why it is `not run`.
"""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

from vaeber.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (needs|not run): ([^\n]*) -->\n+)?```(\w+)\n(.*?)^```", re.M | re.S)


def examples(page):
    for condition, detail, language, text in BLOCK.findall(page.read_text()):
        runnable = language in ("python", "console") and condition != "not run"
        if runnable and all(find_spec(module) for module in re.findall(r"\w+", detail)):
            yield language, text


@pytest.mark.native
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples(page))], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "example"}
    for language, text in examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        else:
            for command in re.findall(r"^\$ vaeber (.*)", text.replace("\\\n", ""), re.M):
                assert main(shlex.split(command, comments=True)) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
