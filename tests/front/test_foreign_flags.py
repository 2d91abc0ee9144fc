"""Command lines as users write them for llama-server and vLLM, with only the program's name changed."""

import json
import os
import re
import shlex

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantmesh.cli import app as cli
from quantmesh.cli import arguments
from quantmesh.cli.foreign_flags import FLAGS, Synonym
from quantmesh_protos.options import DeployOptions, MeshOptions
from quantmesh_protos.sampling import given_fields, read_overrides
from tests.support import command_line
from tests.support.command_line import parse
from tests.support.gguf_export import export
from tests.support.server import launch_command


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-m a.gguf -c 2048 -t 8 -np 4", {"max_model_len": 2048, "threads": 8, "max_num_seqs": 4}),
        ("--model a.gguf -c 0 -t -1 -np -1 -n -1 --seed -1 --threads -1 -ngl 99 -fa on --jinja", {}),
        ("-fa -m a.gguf --alias=chat -ngl 0", {"served_model_name": ("chat",), "device": "cpu"}),
        ("-m a.gguf -ctk q8_0 -ctv q8_0 --port 80", {"kv_cache_dtype": "int8", "port": 80}),
        ("-m a.gguf --sleep-idle-seconds 60", {"idle_timeout": 60, "min_replicas": 0}),
        (
            "-m a.gguf --reasoning-format deepseek -c 8 --max-model-len 8",
            {"reasoning_parser": "auto", "max_model_len": 8},
        ),
        ("-m a.gguf --chat-template-file -t --api-key -c", {"chat_template": "-t", "api_key": ("-c",)}),
        ("--jinja -fa -hf o/r:Q6_K", {"model": "o/r:Q6_K", "served_model_name": ("o/r:Q6_K",)}),
        ("-hf o/r --served-model-name x", {"model": "o/r:latest", "served_model_name": ("x",)}),
        ("-hf o/r:Q6_K -hff f.gguf -a x", {"model": "o/r:f.gguf", "served_model_name": ("x",)}),
        ("serve a.gguf -tp 2 --data-parallel-size 4", {"tensor_parallel_size": 2, "replicas": 4}),
        ("serve a.gguf -pp 2 -sys Hi", {"pipeline_parallel_size": 2, "default_system_prompt": "Hi"}),
        ("serve a.gguf --dtype half --max_model_len 32k", {"dtype": "float16", "max_model_len": 32000}),
        ("serve a.gguf --max-model-len=1.5K -q awq", {"max_model_len": 1536, "quantization": "awq"}),
        ("serve a.gguf --enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        ("serve --enable-lora --max-lora-rank 64 a.gguf --lora-modules a=x b=y", {"lora_modules": ("a=x", "b=y")}),
        ("deploy a.gguf --max-model-len auto --enforce-eager --ssl-ca-certs ca", {"ssl_ca_certs": "ca"}),
        ("run -m a.gguf --temp 0.5 -n 9 -- -c", {"temperature": 0.5, "max_tokens": 9, "prompt": "-c"}),
    ],
)
def test_a_synonym_sets_our_option_and_nothing_else(line, expected):
    found = parse(shlex.split(line))
    found = {name: tuple(value) if isinstance(value, list) else value for name, value in found.items()}
    assert found == {"model": "a.gguf"} | expected


def test_the_flags_of_sampling_become_the_models_defaults():
    options = DeployOptions(**parse(shlex.split("-m a.gguf --temp 0.6 --top-k 20 -n 9")))
    defaults = given_fields(read_overrides(options.override_generation_config))
    assert defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 9}


def test_the_flags_of_a_draft_become_one_config():
    found = parse(["-m", "a.gguf", "-md", "b,c.gguf", "--spec-type", "draft-simple", "--draft-max", "16"])
    assert json.loads(found["speculative_config"]) == {"model": "b,c.gguf"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m a --repeat-penalty 1.1", "--repeat-penalty: send it in each request"),
        ("-m a --rope-scaling yarn", "--rope-scaling: .*config.json"),
        ("-m a --lora b.gguf", "--lora: give --lora-modules"),
        ("-m a -ctk q4_0", "-ctk q4_0: .*--kv-cache-dtype int8"),
        ("-m a -ctk q8_0 -ctv f16", "-ctv f16: it contradicts -ctk q8_0"),
        ("-m a -c 8 --max-model-len 9", "-c 8: it contradicts --max-model-len 9"),
        ("-m a -hf o/r", "-hf o/r: it contradicts -m a"),
        ("-m a -hff b", "needs --hf-repo"),
        ("-m a -xyz", "-xyz: there is no such option"),
        ("-m a -c", "-c: it needs a value"),
        ("serve a --kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8_e4m3: .*int8"),
        ("serve a --speculative-config.method ngram", "keys together"),
        ("run a -dp 2", "--replicas, which this command does not take"),
    ],
)
def test_a_refusal_names_the_flag_and_our_way(line, message):
    [refusal] = cli.prepare(shlex.split(line))[1].refusals
    assert re.search(message, refusal)


def test_every_synonym_is_of_an_option_and_no_row_hides_another():
    known = {*DeployOptions.model_fields, *MeshOptions.model_fields, "hub_repository", "hub_file"}
    for names, row in FLAGS.items():
        for outcome in row.values() if isinstance(row, dict) else [row]:
            if isinstance(outcome, Synonym):
                assert {(outcome.default_in or outcome.option).partition(".")[0], *outcome.also} <= known
        earlier = " ".join(list(FLAGS)[: list(FLAGS).index(names)]).replace("*", ".*").split()
        assert not [name for name in names.split() for pattern in earlier if re.fullmatch(pattern, name)]


def check_that_any_line_is_rewritten_or_refused():
    root, _ = cli.prepare(["serve"])
    native_flags = cli._flags_of(root.commands["serve"])
    vocabulary = [*" ".join(FLAGS).split(), "--", "-", "=", "", "0", "-1", "a", "1k"]

    @settings(derandomize=True, max_examples=300, deadline=None, database=None, phases=["generate"])
    @given(st.lists(st.sampled_from(vocabulary), max_size=6))
    def check(words):
        line = arguments.translate(arguments.respell(words), native_flags)
        assert all(isinstance(word, str) for word in line.arguments)

    check()


def test_any_line_is_rewritten_or_refused():
    assert cli.prepare(["serve", "-c", "1k", "--", "-"])[1].arguments == ["serve", "--max-model-len=1000", "--", "-"]
    check_that_any_line_is_rewritten_or_refused()


def test_the_random_lines_notice_a_synonym_that_takes_every_value_for_a_number(monkeypatch):
    monkeypatch.setattr(arguments, "_value_of", lambda synonym, given: str(int(given)))
    with pytest.raises(ValueError, match="invalid literal"):
        check_that_any_line_is_rewritten_or_refused()


def test_all_refusals_come_at_once_and_the_help_stays_our_own():
    done = command_line.run("-m", "a", "--mirostat", "2", "--mmproj-url", "b", "--jinja")
    assert done.returncode == 2
    assert [line.split(":")[1] for line in done.stderr.splitlines()] == [" --mirostat", " --mmproj-url"]
    shown = command_line.output("serve", "-h")
    assert ("--replicas" in shown, "--jinja" in shown, "--alias" in shown) == (True, False, False)
    assert re.fullmatch(r"quantmesh \d+\.\d+\.\d+\n", command_line.output("--version"))


def test_a_line_of_llama_server_serves(llama, tmp_path, monkeypatch):
    export(llama, file := tmp_path / "model.gguf")
    monkeypatch.setitem(os.environ, "LLAMA_API_KEY", "secret")
    with launch_command("-m", file, "-c", 96, "-t", 1, "-np", 2, "-ngl", 99, "--alias", "chat", "--jinja") as server:
        assert httpx.get(f"{server.wait().url}/v1/models").status_code == 401
        [model] = httpx.get(f"{server.url}/v1/models", headers={"Authorization": "Bearer secret"}).json()["data"]
        assert (model["id"], model["max_model_len"]) == ("chat", 96)
        assert "Note: --jinja is not needed" in server.output
        assert "api_key is taken from LLAMA_API_KEY" in server.output
