import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_keyword_spotting(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--out", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "keyword_spotting.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "delegates: 1; ops left on the CPU: 0" in printed
    assert int(printed.split("reference model: ")[1].split()[0]) >= 36
    assert (tmp_path / "keywords.pte").stat().st_size > 0
