import dataclasses
import html
import io
import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import torch
from rich.console import Console
from torch import nn

import edgequant
from edgequant import EdgequantError, Recipe, Report, Rule
from edgequant.report.builder import get_relative_location
from edgequant.report.model import TrialReport
from edgequant.report.schema import generate_json_schema
from helpers.models import Net, create_images

SCHEMA = Path(__file__).parents[3] / "docs" / "report.schema.json"
NAME = "<img src=x onerror=alert(1)></script>[/bold]{{1}}\x1b[2J"


class CumsumNet(Net):
    def forward(self, pixels):
        return super().forward(pixels).cumsum(1)


@pytest.fixture(scope="module")
def report():
    recipe = Recipe("int8", Rule("float", module="head"))
    return edgequant.quantize(CumsumNet(), create_images(64), recipe=recipe).report


@pytest.fixture(scope="module")
def large_report(report):
    """2,000 ops, of which the worst has a name that is markup everywhere."""
    ops = [
        dataclasses.replace(
            report.ops[i % len(report.ops)],
            name=f"op_{i}",
            sqnr=math.inf if i == 0 else 50 - i / 100,
            error_share=1e-4,
            observed_range=(-1.0, 2.0),
            quantized_range=(-1.0, 1.5),
        )
        for i in range(2000)
    ]
    ops[700] = dataclasses.replace(ops[700], module=NAME, source=NAME, error_share=0.8)
    trials = (TrialReport(1e6, 14.0), TrialReport(1.4e6, 23.0))
    return dataclasses.replace(report, ops=tuple(ops), trials=trials)


def test_each_row_says_where_what_and_why(report):
    rows = {row.name: row for row in report.ops}
    conv, head, total = rows["conv2d_1"], rows["linear"], rows["cumsum"]
    assert (conv.module, conv.format, conv.runs_on) == ("body.0", "int8", "delegate 1")
    assert re.search(r"models.py:\d+$", conv.source)
    assert (conv.stored_bytes, conv.float_bytes) == (8 * 8 * 9 + 32, (8 * 8 * 9 + 8) * 4)
    assert (head.format, head.reason) == ("float", "the recipe's rule for module='head'")
    assert 'node = "linear" and format = "int8"' in head.change
    assert total.runs_on == "cpu"
    assert "No rule" in total.change
    (left,) = report.program.cpu_ops
    assert (left.op, left.reason) == ("cumsum", f"it is not quantized: {total.reason}")
    assert head in [row for row, _ in report.attention]


def test_explain_needs_no_data_and_agrees(report):
    recipe = Recipe("int8", Rule("float", module="head"))
    plan = edgequant.explain(CumsumNet(), recipe=recipe, example=torch.zeros(1, 3, 8, 8))
    assert [(r.name, r.format) for r in plan.ops] == [(r.name, r.format) for r in report.ops]
    assert plan.program is None
    assert "<table>" in plan.to_html()


def test_a_model_without_ops_has_a_report():
    plan = edgequant.explain(nn.Identity(), example=torch.zeros(1))
    assert "none" in str(plan)
    assert "0 ops" in plan.to_html()


def test_json_follows_the_documented_schema(large_report, tmp_path):
    large_report.save(tmp_path / "r.JSON")
    document = json.loads((tmp_path / "r.JSON").read_text(), parse_constant=pytest.fail)
    jsonschema.validate(document, json.loads(SCHEMA.read_text()))
    assert document["ops"][700]["module"] == NAME
    assert document["ops"][0]["sqnr"] == 999


def test_the_terminal_shows_the_worst_first_and_names_as_text(large_report):
    console = Console(file=io.StringIO(), soft_wrap=True)
    console.print(large_report)
    text = console.file.getvalue()
    assert text.split("Needs attention\n")[1].startswith(
        f"  {NAME[:-4]}\\x1b[2J (op_700) causes 80%"
    )
    assert "\x1b" not in text
    assert (
        len(str(large_report).splitlines())
        < 50
        < len(large_report.to_text(all_ops=True).splitlines())
    )


def test_the_documented_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == json.loads(generate_json_schema())


def test_a_json_report_loads_again(large_report):
    text = large_report.to_json()
    loaded = Report.from_json(text)
    assert loaded.to_json() == text
    assert loaded.ops[1:] == large_report.ops[1:]
    assert loaded.program == large_report.program
    with pytest.raises(EdgequantError, match=r"ops\.0\.name"):
        Report.from_json(text.replace('"name"', '"title"'))


def test_repeated_blocks_share_a_line(report):
    conv = next(op for op in report.ops if op.name == "conv2d")
    modules = [f"blocks.{index}.{name}" for index in range(30) for name in ("expand", "project")]
    ops = tuple(dataclasses.replace(conv, module=module, error_share=0.0) for module in modules)
    lines = str(dataclasses.replace(report, ops=ops)).splitlines()[-2:]
    assert [line.split()[:3] for line in lines] == [
        ["30", "blocks.*.expand", "int8"],
        ["30", "blocks.*.project", "int8"],
    ]


def test_the_report_shows_the_search_and_the_algorithms():
    report = edgequant.quantize(Net(), create_images(64), min_sqnr=38).report
    promoted = [op for op in report.ops if op.stored_bytes and op.format != "int8"]
    assert promoted
    assert all("search" in op.reason and "recipe" not in op.reason for op in promoted)
    assert report.outputs["output 0"] in [trial.sqnr for trial in report.trials]
    assert all(op.cost > 0 for op in promoted)
    assert report.algorithms
    for algorithm in report.algorithms:
        assert algorithm.detail in str(report)


def test_the_summary_names_the_libraries_to_link(report):
    assert report.summary["Link with"] == "executorch, xnnpack_backend, portable_ops_lib"


def test_source_locations_are_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert get_relative_location(f"{Path.cwd()}/src/net.py:3") == "src/net.py:3"
    assert get_relative_location("/home/ann/.venv/site-packages/timm/a.py:3") == "timm/a.py:3"
    assert get_relative_location(r"C:\Users\ann\net.py:3") == "net.py:3"


@pytest.mark.parametrize("recipe", ["int8", "a16w8"])
def test_advice_for_an_npu_is_never_float(recipe):
    plan = edgequant.explain(Net(), "ethos-u55-128", recipe, example=create_images(1))
    assert all(op.change and "float" not in op.change for op in plan.ops)


def test_the_notebook_view_is_the_page(report: Report):
    (source,) = re.findall(r'srcdoc="([^"]*)"', report._repr_html_())
    assert html.unescape(source) == report.to_html()


BROWSER_SCRIPT = """<script>
const $ = s => document.querySelector(s), all = s => [...document.querySelectorAll(s)];
const shown = () => all("tbody tr").filter(row => row.offsetHeight);
const observed = {rows: shown().length, images: all("img").length};
observed.requests = performance.getEntriesByType("resource").length;
observed.charts = ["#errors", "#sensitive svg", "#ranges", "#sizes svg", "#delegates",
  "#costs svg", "#trials svg"]
  .filter(s => $(s).getBBox().width > 100).length;
const error = all("th").find(th => th.textContent == "Error");
error.click(); error.click();
observed.worst = shown()[0].cells[2].textContent;
$("#filter").value = "FLOAT head"; $("#filter").dispatchEvent(new Event("input"));
observed.filtered = shown().length;
$("#sensitive [data-row]").dispatchEvent(new Event("click", {bubbles: true}));
observed.chosen = $(".chosen").offsetHeight && $(".chosen").id;
document.documentElement.textContent = JSON.stringify(observed);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(large_report, tmp_path):
    (path := tmp_path / "r.html").write_text(large_report.to_html() + BROWSER_SCRIPT, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    observed = json.loads(html.unescape(dom[dom.index("{") : dom.rindex("}") + 1]))
    assert (observed["rows"], observed["charts"], observed["images"], observed["requests"]) == (
        2000,
        7,
        0,
        0,
    )
    assert observed["worst"].startswith(NAME)
    assert observed["filtered"] == sum(row.module == "head" for row in large_report.ops) > 0
    assert observed["chosen"] == "op-700"
