"""The files beside a model's weights that change its answers."""

import json
import shutil

import pytest
import transformers

from quantmesh import QuantmeshError, load_tokenizer
from quantmesh.evaluation import evaluate
from quantmesh_loader.exporter.export import export as export_folder
from quantmesh_loader.job import LoadJob
from quantmesh_loader.readers import text
from quantmesh_loader.sources.model_root import check_within
from quantmesh_protos.options import ModelOptions
from tests.support import loading, tiny
from tests.support.gguf_export import export
from tests.support.hub import mock_hub

TEMPLATES = {"default": "plain {{ messages }}", "tool_use": "with {{ tools }}"}
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def with_templates(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder)
    assert (folder / TOOL_USE).exists()
    return folder


@pytest.fixture
def from_hub(folder, tmp_path, monkeypatch):
    """Loads the folder as a Hub model. Also gives the files that were downloaded."""

    def load():
        with LoadJob(ModelOptions(model="owner/tiny"), str(tmp_path / "store")) as job:
            return list(job.events())[-1].loaded

    with mock_hub({"owner/tiny": folder}) as (address, downloads):
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield load, downloads


def templates_of(spec):
    return {"default": spec.chat_template, "tool_use": spec.tool_template}


def test_the_templates_that_transformers_saves_are_read_and_an_edit_is_noticed(with_templates):
    with loading.entry(with_templates) as first:
        assert templates_of(first.manifest.text) == TEMPLATES
    (with_templates / TOOL_USE).write_text("edited")
    with loading.entry(with_templates) as second:
        assert second.manifest.text.tool_template == "edited"
    assert first.manifest.version != second.manifest.version


def test_the_templates_are_downloaded(with_templates, from_hub, monkeypatch):
    load, _ = from_hub
    assert templates_of(load().text) == TEMPLATES
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert templates_of(load().text) == TEMPLATES


def test_the_templates_are_exported(with_templates, tmp_path):
    export_folder(ModelOptions(model=with_templates), tmp_path / "out", lambda *_: None)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATES


def test_template_files_replace_all_of_the_configs_as_in_transformers(folder):
    listed = [{"name": name, "template": template} for name, template in TEMPLATES.items()]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=listed)
    (folder / "chat_template.jinja").write_text("newer")
    expected = transformers.AutoTokenizer.from_pretrained(folder).get_chat_template(tools=[{}])
    spec = text.read_text(folder)
    assert (spec.tool_template or spec.chat_template) == expected == "newer"


def test_a_processors_template_is_used_where_the_tokenizer_has_none(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert text.read_text(folder).chat_template == tiny.TEMPLATE
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert text.read_text(folder).chat_template == "the processor's"


@pytest.mark.parametrize("linked", [TOOL_USE, "additional_chat_templates"])
@pytest.mark.parametrize("tokenizer", [False, True])
def test_a_template_may_not_lead_outside_the_model_root(with_templates, tmp_path, linked, tokenizer):
    options = ModelOptions(model=with_templates)
    if tokenizer:
        options = ModelOptions(model="owner/tiny", tokenizer=with_templates / "tokenizer.json")
    check_within(options, str(with_templates))
    (with_templates / linked).symlink_to((with_templates / linked).rename(tmp_path / "outside"))
    with pytest.raises(QuantmeshError, match=r"tool_use\.jinja leads outside"):
        check_within(options, str(with_templates))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_text_files_read_the_same_however_they_were_saved(llama, folder, tmp_path, store, encoding, newline):
    def perplexity(name, **saving):
        (tmp_path / name).write_text("The tower\nis old.\n\nIt stands.\n", **saving)
        return evaluate(ModelOptions(model=llama), None, tmp_path / name, 512, store)

    assert perplexity("saved.txt", encoding=encoding, newline=newline) == perplexity("clean.txt")
    template = "Café\n{{ messages }}\n"
    (file := folder / "chat_template.jinja").write_text(template, encoding, newline=newline)
    assert text.read_text(folder).chat_template == template
    options = ModelOptions(model=llama, chat_template=file)
    assert text.apply_overrides(text.read_text(llama), options, print).chat_template == template


def test_an_empty_template_file_is_refused_as_such(llama, tmp_path):
    (file := tmp_path / "template.jinja").write_text("\n")
    with pytest.raises(QuantmeshError, match=r"template\.jinja is empty"):
        text.apply_overrides(text.read_text(llama), ModelOptions(model=llama, chat_template=file), print)


@pytest.mark.parametrize("encoding", ["cp1252"])
def test_a_template_in_another_encoding_is_refused(folder, encoding):
    (folder / "chat_template.jinja").write_text("Café {{ messages }}", encoding)
    with pytest.raises(QuantmeshError, match=r"chat_template\.jinja .* not UTF-8"):
        text.read_text(folder)


def test_a_tokenizer_with_a_byte_order_mark_is_read(llama, folder):
    (folder / "tokenizer.json").write_text(tiny.tokenizer_json(), "utf-8-sig")
    assert text.read_text(folder) == text.read_text(llama)


@pytest.mark.parametrize("place", ["added_tokens_decoder", "added_tokens.json", "additional_special_tokens"])
def test_tokens_that_are_listed_outside_tokenizer_json_are_added_as_in_transformers(folder, place):
    plain = load_tokenizer(folder)
    sample = "<new> the other</s>  tower"
    if place == "added_tokens_decoder":
        listed = {
            plain.token_to_id("</s>"): {"content": "</s>", "special": True, "normalized": False, "rstrip": True},
            plain.get_vocab_size(): {"content": "<new>", "special": False, "normalized": False},
        }
        tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    elif place == "added_tokens.json":
        (folder / place).write_text(json.dumps({"<new>": plain.get_vocab_size()}))
    else:
        tiny.edit_json(folder / "tokenizer_config.json", additional_special_tokens=["he"])
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(sample)
    assert load_tokenizer(folder).encode(sample).ids == expected != plain.encode(sample).ids


@pytest.mark.parametrize("removed", [[], ["model.safetensors"], ["model.safetensors", "config.json"]])
def test_an_adapter_is_refused_with_or_without_its_base_model(folder, removed):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    shutil.copy(folder / "model.safetensors", folder / "adapter_model.safetensors")
    for name in removed:
        (folder / name).unlink()
    with pytest.raises(QuantmeshError, match=r"adapter_config\.json.*merge it"):
        loading.entry(folder)


def test_an_adapter_on_the_hub_is_refused_before_any_download(folder, from_hub):
    load, downloads = from_hub
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(QuantmeshError, match=r"adapter_config\.json.*merge it"):
        load()
    assert not downloads


def test_a_gguf_adapter_is_refused(llama, tmp_path):
    file = export(llama, tmp_path / "lora.gguf", metadata={"general.type": "adapter", "adapter.type": "lora"})
    with pytest.raises(QuantmeshError, match=r"is an adapter.*llama-export-lora"):
        loading.entry(file)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "transformers_weights", "other.safetensors"),
        ("config.json", "configuration_files", ["config.5.0.0.json"]),
        ("tokenizer_config.json", "fast_tokenizer_files", ["tokenizer.5.0.0.json"]),
    ],
)
def test_a_key_that_sends_transformers_to_other_files_is_refused(folder, file, key, value):
    tiny.edit_json(folder / file, **{key: value})
    with pytest.raises(QuantmeshError, match=f"{key}.* not supported"):
        loading.entry(folder)
