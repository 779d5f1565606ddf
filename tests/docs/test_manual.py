"""Runs the code of the manual page by page, as a reader would, and that of the released manual."""

import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import edgequant
from edgequant.cli import main

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED_MANUAL = sorted(Path(__file__).with_name("released").glob("*.md"))


def find_code_blocks(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    return [token for token in tokens if token.type == "fence" and token.info]


def has_python_code(page):
    return any(block.info == "python" for block in find_code_blocks(page))


@pytest.mark.parametrize(
    "page",
    list(filter(has_python_code, MANUAL + RELEASED_MANUAL)),
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    """A page's blocks share one namespace. A block with a file name after its language is saved."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for block in find_code_blocks(page):
        match block.info.split():
            case ["python"]:
                exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), vars(module))
            case [_, name]:
                Path(name).write_text(block.content)
            # Commands run on the pages that save a model for them, unless they download one.
            case ["sh"] if Path("model.pt2").exists():
                for line in block.content.splitlines():
                    if line.startswith("edgequant ") and not re.search(" (hf|timm):", line):
                        assert main(shlex.split(line, comments=True)[1:]) == 0, line


def test_the_api_reference_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in edgequant.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_the_op_table_is_current():
    page = runpy.run_path(str(ROOT / "docs/op_table.py"))["render_page"]()
    assert (ROOT / "docs/ops.md").read_text("utf-8") == f"{page}\n"


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        file = page.parent / (name or page.name)
        assert file.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.+)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in titles], link
