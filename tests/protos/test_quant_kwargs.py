import json

import pytest

from quantmesh import QuantmeshError
from quantmesh_protos.options import ModelOptions

WANTED = {"num_bits": 4, "symmetric": False, "ignore": ["lm_head", "re:.*\\d{1,2}"], "rules": {"a": {"num_bits": 8}}}
YAML = "num_bits: 4\nsymmetric: no\nignore:\n  - lm_head\n  - re:.*\\d{1,2}\nrules:\n  a: {num_bits: 8}\n"


def parsed(given):
    options = ModelOptions(model="m", quant_kwargs=given)
    # The options must survive the JSON in which they cross an RPC.
    assert ModelOptions(**json.loads(options.model_dump_json())) == options
    return options.quant_kwargs


@pytest.mark.parametrize(
    "given",
    [
        WANTED,
        json.dumps(WANTED),
        'num_bits=4, symmetric=False, ignore=lm_head,re:.*\\d{1,2}, rules={"a": {"num_bits": 8}}',
        "num-bits=4,ignore=[lm_head],symmetric=false,ignore=re:.*\\d{1,2},rules={a: {num_bits: 8}},",
    ],
)
def test_every_form_means_the_same(given):
    assert parsed(given) == WANTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a=b.json", json.dumps(WANTED, indent="\t")), ("a.yaml", YAML)])
def test_a_file_may_be_json_or_yaml_as_any_editor_saves_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert parsed(tmp_path / name) == parsed(str(tmp_path / name)) == WANTED


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ('{"num_bits": 4', "not valid JSON"),
        ('{"num_bits": 4, "num_bits": 8}', "num_bits is given twice"),
        ("num_bits=4,num_bits=8", "num_bits is given twice"),
        ("rules={a: 1, a: 2}", "a is given twice"),
        ("num_bits=4,8", "'8' is not of the form key=value"),
        ("absent.json", "there is no file absent.json"),
        ("[4]", "should be a mapping"),
        ({"ignore": {"a"}}, "JSON cannot"),
    ],
)
def test_a_bad_form_says_what_is_wrong(given, message):
    with pytest.raises(QuantmeshError, match=message):
        parsed(given)


def test_an_empty_file_does_not_pass_for_no_overrides(tmp_path):
    (tmp_path / "a.json").write_text("\n")
    with pytest.raises(QuantmeshError, match=r"a\.json is empty"):
        parsed(tmp_path / "a.json")


@pytest.mark.parametrize("name", ["model", "quant_kwargs", "tokenizer", "chat_template", "revision", "quantization"])
def test_an_argument_that_is_not_utf8_is_refused_by_name(name):
    with pytest.raises(QuantmeshError, match=f"(?i)^{name}: .*unicode"):
        ModelOptions(**{"model": "m", name: b"ignore=\xff".decode(errors="surrogateescape")})
