import pytest
from torch import nn

from edgequant import EdgequantError, Format, Quantizer, Recipe, Rule
from edgequant.scheme import INT8_WEIGHT, INT16
from helpers.models import Net, create_images, get_formats

# Every release must read this file as it stands.
VERSION_1 = """\
version = 1

[[rule]]
format = "int8"

[[rule]]
format = "float"
module = "body.*"
module_type = "Conv2d"
op = "conv2d"
node = "conv2d_1"

[[rule]]
format = "int8-dynamic"
io = "outputs"
optional = true
"""
CUSTOM_FORMAT = b"""
version = 1
[[rule]]
format.name = "custom"
format.activation = {dtype = "int8", low = -128, high = 127}
format.weight = {%s}
"""
RECIPE = Recipe(
    "int8",
    Rule("float", module="body.*", module_type="Conv2d", op="conv2d", node="conv2d_1"),
    Rule("int8-dynamic", io="outputs", optional=True),
)


def test_version_1_is_read_and_obeyed(tmp_path):
    (path := tmp_path / "r.toml").write_text(VERSION_1)
    assert Recipe.load(path) == RECIPE
    formats = get_formats(Quantizer("xnnpack", str(path)), Net(), create_images(1))
    assert (formats["conv2d"].name, formats["conv2d_1"]) == ("int8", None)
    assert formats["linear"].name == "int8-dynamic"


def test_a_file_from_windows_is_the_same(tmp_path):
    text = VERSION_1.replace("int8", "INT8").replace("float", "Float")
    (path := tmp_path / "R.TOML").write_text(text, "utf-8-sig", newline="\r\n")
    assert Recipe.of(str(path)) == RECIPE


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(),
        RECIPE,
        Recipe(Rule("float", module='a"b\\c\n[é]', module_type=nn.Linear)),
        Recipe("int8", Rule(Format("wide", INT16, INT8_WEIGHT), op="add")),
    ],
)
def test_round_trip(recipe, tmp_path):
    recipe.save(tmp_path / "r.toml")
    assert Recipe.load(tmp_path / "r.toml") == recipe


def test_a_predicate_cannot_be_saved(tmp_path):
    with pytest.raises(EdgequantError, match="predicate"):
        Recipe(Rule("float", where=bool)).save(tmp_path / "r.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version = 2\nnovel = 1", "'version' is 2.*reads version 1"),
        (b"", "needs the key 'version'"),
        (b"version = 1\nrules = []", "unknown key 'rules'. Allowed: version, rule"),
        (b"version = 1\n[rule]\nformat = 'int8'", r"must be \[\[rule\]\] tables"),
        (b"version = 1\n[[rule]]\nformat = 'int8'\nmodul = 'a'", "rule 1.*'modul'.*module_type"),
        (b"version = 1\n[[rule]]\nformat = 8", "'format' in rule 1 must be a string"),
        (b"version = 1\n[[rule]]\nmodule = 'a'", "needs the key 'format'"),
        (b"version = 1\n[[rule]]\nformat = 'fp8'", "'format' is one of: int8, int8-dynamic"),
        (b"version = 1\n[[rule]]\nformat = int8", "line 3"),
        (b"version = 1\nrule = [1]", "rule 1 must be a table, not 1"),
        (b"version = '1'", "'version' in the file must be a whole number, not '1'"),
        (b"version = true", "'version' in the file must be a whole number"),
        (CUSTOM_FORMAT % b"dtype = 'int4', low = -8, high = 7", "weight of rule 1.*'int16'"),
        (CUSTOM_FORMAT % b"dtype = 'int8', low = -8, high = 300", "weight of rule 1.*-128 to 127"),
        (CUSTOM_FORMAT % b"dtype = 'int8', low = -8, hi = 7", "'hi'. Allowed: dtype, low, high"),
        ("version = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_errors_name_the_key(content, message, tmp_path):
    (path := tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(EdgequantError, match=message):
        Quantizer("xnnpack", path)
