"""Signatures, docstrings, the type stub and spelling suggestions of the public functions."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import shapward
from scripts.generate_stub import STUB_PATH, generate_stub
from shapward.methods.interactions.result import InteractionsResult
from shapward.methods.shapley.options import ShapleyOptions
from shapward.options.parsing import dump_explicit_options
from shapward.options.signatures import expand_options
from shapward.registry import METHODS
from shapward.statistics.interaction_graph.graph import InteractionGraph
from shapward.tables import describe_table
from shapward_cli.main import app

REPOSITORY_ROOT = Path(__file__).parents[1]
FUNCTIONS_WITH_EXAMPLES = [
    *(function for _, function in inspect.getmembers(shapward, inspect.isfunction)),
    describe_table,
    InteractionsResult.report,
]
PUBLIC_FUNCTIONS = [
    *FUNCTIONS_WITH_EXAMPLES,
    *(getattr(shapward.Client, name) for name in (*METHODS, "explain")),
    InteractionsResult.graph,
    InteractionGraph.redraw,
]


def get_qualified_name(function):
    return function.__qualname__


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=get_qualified_name)
def test_every_parameter_is_named_and_documented(function):
    parameters = inspect.signature(function).parameters
    assert not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    section = re.search(r"\nParameters\n-+\n(.*?)\n\nReturns\n", inspect.getdoc(function), re.DOTALL)[1]
    entries = re.findall(r"^(\w[\w, ]*?)(?: : .*)?\n    \S", section, re.MULTILINE)
    assert sorted(", ".join(entries).split(", ")) == sorted(set(parameters) - {"self"})


@pytest.mark.parametrize("function", FUNCTIONS_WITH_EXAMPLES, ids=get_qualified_name)
def test_docstring_example_runs(function):
    namespace = dict(vars(inspect.getmodule(function)))
    example = doctest.DocTestParser().get_doctest(function.__doc__, namespace, function.__name__, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("name", METHODS)
def test_signatures_have_the_defaults_of_the_options_model(name):
    assert name in shapward.__all__
    for function in getattr(shapward, name), getattr(shapward.Client, name):
        parameters = inspect.signature(function).parameters
        for option_name, field in METHODS[name].options.model_fields.items():
            assert field.is_required() or parameters[option_name].default == field.default


def test_only_passed_options_count_as_set():
    @expand_options(ShapleyOptions)
    def parse_options(*, options):
        return ShapleyOptions.parse(options)

    assert dump_explicit_options(parse_options()) == {}
    assert dump_explicit_options(parse_options(seed=0, by=None)) == {"seed": 0, "by": None}


@pytest.mark.parametrize(
    ("misspelt_keyword", "expected"), [("tolerence", "tolerance"), ("backgrond", "background")]
)
def test_misspelt_keyword_gets_a_suggestion(misspelt_keyword, expected):
    with pytest.raises(shapward.OptionError, match=f"{misspelt_keyword}: .* Did you mean '{expected}'"):
        shapward.shapley("model.json", pd.DataFrame(), **{misspelt_keyword: 1})


def test_options_model_suggests_only_similar_names():
    with pytest.raises(shapward.OptionError, match="Did you mean 'seed'"):
        ShapleyOptions.parse({"sead": 1})
    with pytest.raises(shapward.OptionError, match=r"^xyz: There is no such option\.$"):
        ShapleyOptions.parse({"xyz": 1})


def test_misspelt_flag_gets_a_suggestion():
    result = CliRunner().invoke(app, ["shapley", "--tolerence", "0.1"])
    assert result.exit_code == 2
    assert "--tolerance" in result.output


def test_package_import_loads_no_dependency():
    code = "import sys, shapward; print({'pydantic', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_stub_is_current():
    assert (REPOSITORY_ROOT / STUB_PATH).read_text("utf-8") == generate_stub(), "Run `make stub`."


def test_mypy_reports_misspelt_keywords(tmp_path):
    script = tmp_path / "analysis.py"
    script.write_text(
        "import shapward\n"
        "result = shapward.shapley('model.json', 'data.csv', tolerance=0.1, groups={'a': ('b', 'c')})\n"
        "shapward.shapley('model.json', 'data.csv', tolerence=0.1)\n"
        "shapward.Client().patterns(values=result, manual_nun=3)\n"
        "result.report(titel='Age')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(script)]
    output = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True).stdout
    assert re.findall(r'Unexpected keyword argument "(\w+)"', output) == ["tolerence", "manual_nun", "titel"]
    assert "Found 3 errors" in output
