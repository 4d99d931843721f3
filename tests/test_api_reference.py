"""The API reference is current, and the docstrings from which it is generated are complete."""

import ast
import re

import webdataset

import streamshard as ss
from tools.api_reference import MEMBERS, PAGE, Entry, collect_entries, generate_page, get_parameters, parse_module

ACCELERATE_HOOKS = {"collate_fn", "prefetch_factor"}


def find_undescribed_parameters(entry):
    """Return the parameters that neither begin an item of a list such as `Args:` nor appear in backticks."""
    item_heads = re.findall(r"^ {4}([\w*, ]+): ", entry.docstring, re.MULTILINE)
    described = set(re.findall(r"\w+", " ".join(item_heads))) | set(re.findall(r"`\**(\w+)", entry.docstring))
    return [parameter.name for parameter in entry.parameters or () if parameter.name not in described]


def test_api_page_is_current():
    assert PAGE.read_text() == generate_page(), "Run `python -m tools.api_reference`."


def test_every_public_name_has_a_docstring():
    assert [entry.name for entry in collect_entries() if not entry.docstring] == []


def test_every_docstring_describes_each_parameter():
    undescribed = {entry.name: find_undescribed_parameters(entry) for entry in collect_entries()}
    assert {name: parameters for name, parameters in undescribed.items() if parameters} == {}


def test_parameter_in_plain_prose_counts_as_undescribed():
    def resize(image, size, *, mode="linear", **options):
        pass

    docstring = "Resize `image` to a size.\n\nArgs:\n    **options: Passed on with the mode."
    assert find_undescribed_parameters(Entry("resize", "", docstring, get_parameters(resize))) == ["size", "mode"]


def test_every_loader_method_and_chained_method_is_documented():
    for owner in (ss.WebLoader, ss.FluidInterface):
        documented = {*ss.__all__, *MEMBERS["DataPipeline"].split(), *MEMBERS[owner.__name__].split()}
        assert {name for name in vars(owner) if not name.startswith("_")} - documented - ACCELERATE_HOOKS == set()


def test_names_reexported_from_webdataset_are_listed_for_type_checkers():
    nodes = [node for statement in parse_module("streamshard") for node in ast.walk(statement)]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "webdataset"]
    listed = {alias.asname for node in imports for alias in node.names}
    foreign = {name for name in dir(webdataset) if not name.startswith("_") and name not in ss.__all__}
    assert listed == {name for name in foreign if getattr(ss, name) is getattr(webdataset, name)}
