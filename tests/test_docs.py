"""The README's and the manual's examples run, in order, in one folder and one namespace for each page.

A `python` block is executed, and a block that starts with `# File: NAME` is saved under that name. On the
pages that show output, each `$ treadle` line runs too, and the words shown must be in the real output.
"""

import os
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from treadle.__main__ import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_OUTPUT = {"tutorial.md", "runs.md", "configuration.md"}
BLOCKS = {
    page: re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S) for page in PAGES
}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def words(text):
    return set(re.findall(r"[A-Za-z_]{3,}", text))


def check_command(line, shown, capsys):
    capsys.readouterr()
    status = 0
    try:
        main(shlex.split(line.replace("\\\n", "")))
    except SystemExit as exit:
        status = exit.code
    printed = "".join(capsys.readouterr())
    assert status == (2 if shown.startswith("Error:") else 0), printed
    assert words(shown) <= words(printed), printed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "python" in dict(BLOCKS[page])], ids=lambda page: page.name
)
def test_the_snippets_run(page, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, (language, block) in enumerate(BLOCKS[page]):
        if named := re.match(r"# File: (\S+)", block):
            Path(named[1]).write_text(block, encoding="utf-8")
        elif language == "python":
            exec(compile(block, f"{page.name}, block {number}", "exec"), vars(module))
        elif language == "text" and page.name in PAGES_WITH_OUTPUT:
            assert words(block) <= words("".join(capsys.readouterr()))
        elif language == "console" and page.name in PAGES_WITH_OUTPUT:
            for line, shown in re.findall(r"^\$ treadle ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                check_command(line, shown, capsys)
    assert any(not name.startswith("__") for name in vars(module))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
