"""Files of options and plain texts, as editors and programs save them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantmesh import QuantmeshError
from quantmesh_protos import documents
from quantmesh_protos.documents import read_text_file

SETTINGS = {"name": "Café 🦙", "damping": 1e-05, "sizes": [1e16, 2], "rules": {"a": None}}
POWERS_OF_TEN = st.integers(-30, 30).map(lambda exponent: float(f"1e{exponent}"))
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | POWERS_OF_TEN
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(max_size=80), values),
    max_leaves=8,
)


def check_that_json_reads_back():
    @settings(derandomize=True, max_examples=60, deadline=None, database=None, phases=["generate"])
    @given(st.lists(JSON_VALUES), st.sampled_from([None, 2, "\t"]))
    def reads_back(values, indent):
        assert documents.parse_yaml("file", json.dumps(values, indent=indent)) == values

    reads_back()


def test_whatever_the_json_module_writes_reads_back():
    check_that_json_reads_back()


@pytest.mark.parametrize("method", ["construct_scalar", "scan_to_next_token", "scan_plain"])
def test_the_json_property_notices_each_gap_in_pyyaml(monkeypatch, method):
    monkeypatch.delattr(documents._Loader, method)
    with pytest.raises((AssertionError, QuantmeshError)):
        check_that_json_reads_back()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", ["mesh.json", "mesh.yaml", "mesh"])
def test_json_reads_the_same_under_any_name_and_in_any_editors_encoding(tmp_path, name, encoding):
    (tmp_path / name).write_text(json.dumps(SETTINGS, indent="\t") + "\t\n", encoding, newline="\r\n")
    assert documents.read_document(tmp_path / name) == SETTINGS


def test_a_plan_that_was_saved_under_a_json_name_is_still_yaml(tmp_path):
    (tmp_path / "plan.json").write_text("rules:\n  a: {num_bits: 8}\n")
    assert documents.read_document(tmp_path / "plan.json") == {"rules": {"a": {"num_bits": 8}}}


def test_a_commit_that_looks_like_an_exponent_stays_text():
    assert documents.parse_yaml("file", "models: [{revision: 12e3456}]") == {"models": [{"revision": "12e3456"}]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("name: Café".encode("cp1252"), "save it as UTF-8"),
        ("\r\n".encode("utf-16"), "is empty"),
        (b'{"a": 1, "a": 2}', "a is given twice"),
        (json.dumps({"k" * 1024: 1}).encode(), "not valid YAML or JSON"),
        (b'// Ours\n{\n"a": 1}', "a comment begins with #"),
        ("```yaml\na: 1\n```".encode("utf-16"), "belong to Markdown"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(QuantmeshError, match=message):
        documents.read_document(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_plain_text_in_utf16_reads_as_a_clean_one(tmp_path, encoding):
    (tmp_path / "text").write_text("The café\n", encoding, newline="\r\n")
    assert read_text_file(tmp_path / "text") == "The café\n"
