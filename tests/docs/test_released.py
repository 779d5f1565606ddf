"""Files that version 0.1.0 wrote must still open whole. `test_manual.py` runs its programs."""

import json
import runpy
from pathlib import Path

import jsonschema

import edgequant
from edgequant import Recipe, Report, Rule

RELEASED = Path(__file__).with_name("released")


def test_a_released_recipe_selects_the_same_nodes():
    model, data = runpy.run_path(str(RELEASED / "model.py"))["create_model_and_data"]()
    recipe = Recipe.load(RELEASED / "recipe.toml")
    assert recipe == Recipe(Rule("float", node="conv1d"), Rule("float", node="linear_2"))
    assert recipe.to_toml() == (RELEASED / "recipe.toml").read_text()

    def get_layer_formats(report):
        return {(op.name, op.format) for op in report.ops if op.op in ("conv2d", "linear")}

    report = edgequant.explain(model, recipe=recipe, example=data[:1])
    assert get_layer_formats(report) == get_layer_formats(Report.load(RELEASED / "report.json"))


def assert_contains(actual, expected):
    """Keys may have been added, but every released key keeps its value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_a_released_report_opens_whole():
    document = json.loads((RELEASED / "report.json").read_text())
    report = Report.load(RELEASED / "report.json")
    assert_contains(json.loads(report.to_json()), document)
    assert "54.5 dB" in str(report)
    assert "cumsum" in report.to_html()
    schema = json.loads((RELEASED.parents[2] / "docs/report.schema.json").read_text())
    jsonschema.validate(document, schema)
