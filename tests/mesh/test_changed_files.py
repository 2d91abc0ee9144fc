"""What a running mesh does when its file, its checkpoints or its adapters change."""

import json
import shutil

import openai
import pytest
import torch
import yaml
from transformers import PreTrainedTokenizerFast

from tests.support import adapters, command_line, scripted, tiny
from tests.support.server import launch_command, wait_until
from tests.support.traffic import connect

PROMPT = tiny.TOKENS[:8]
CHAT = [{"role": "user", "content": "The soup"}]
TRAINED_TEMPLATE = "{% for message in messages %}Q: {{ message.content }}\n{% endfor %}A:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the mesh file, and all that the file names."""
    folder = tmp_path_factory.mktemp("changes")
    tiny.save(folder / "base")
    (folder / "broken.gguf").write_text("hello")
    for seed, name in enumerate(("plain", "tuned")):
        adapters.save(folder / "base", folder / name, seed)
    tiny.save_tokenizer(folder / "tuned")
    (folder / "tuned" / "chat_template.jinja").write_text(TRAINED_TEMPLATE)
    return folder


def model(name="m", path="base", **options):
    exact = {"threads": 1, "dtype": "float32", "activations": "float"}
    return {"model": path, "served_model_name": name, **exact, **options}


def write(folder, *models, **mesh_options):
    """The flags of `launch_command` override the port, which must not count as a change."""
    in_file = {"store": "store", "port": 1, "max_queue_length": 99, **mesh_options, "models": list(models)}
    (folder / "mesh.yaml").write_text(yaml.safe_dump({key: value for key, value in in_file.items() if value}))
    return folder / "mesh.yaml"


@pytest.fixture(scope="module")
def server(folder):
    file = write(folder, model("absent", "absent.gguf"), model(), model("broken", "broken.gguf"))
    with launch_command("serve", "--config", file, "--store", folder / "store") as launched:
        yield launched.wait()


def apply(server, *arguments):
    return server.cli("apply", *arguments).splitlines()


def failures(server):
    return {failure["name"]: failure["cause"] for failure in server.status()["failures"]}


@pytest.fixture
def tuned(server, folder):
    """Loads the adapter `tuned` for `m`, by a command and not from the file."""
    if "tuned" not in server.listed():
        server.cli("load-adapter", "m", "tuned", folder / "tuned")


@pytest.fixture
def adapted(server, folder):
    """Brings the mesh to one model, `n`, with the adapter `plain`."""
    apply(server, write(folder, model("n", lora_modules={"plain": "plain"})), "--prune")


@pytest.fixture
def asleep(server, adapted):
    """Lets `n` fall asleep."""
    server.cli("scale", "n", "--min-replicas", 0)
    server.cli("scale", "n", "--idle-timeout", 0.5)
    wait_until(lambda: not server.replicas("n"))


def best_logprob(server, name):
    """Tells apart the weights that answer."""
    reply = connect(server.url).completions.create(model=name, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)
    return reply.choices[0].logprobs.token_logprobs[0]


def expected_logprob(base, adapter=None):
    logits = adapters.logits(base, adapter, PROMPT) if adapter else tiny.logits(base, PROMPT)
    return pytest.approx(torch.as_tensor(logits[-1]).log_softmax(-1).max().item(), abs=1e-3)


def test_the_others_are_served_when_a_model_fails_and_its_cause_is_shown(server):
    assert (server.listed(), server.health()) == ({"m": None}, 200)
    causes = failures(server)
    assert causes.keys() == {"absent", "broken"}
    assert "no such file" in causes["absent"]
    [line] = [line for line in server.cli("status").splitlines() if line.startswith("broken")]
    assert "failed" in line
    assert "is not a GGUF file" in line
    with pytest.raises(openai.InternalServerError, match="is not a GGUF file"):
        best_logprob(server, "broken")


def test_apply_names_the_mesh_options_that_need_a_restart_and_changes_nothing(server, folder):
    file = write(folder, model("other"), admin_key="secret", max_queue_length=None)
    assert "another admin_key, max_queue_length than" in server.cli_error("apply", file)
    assert server.listed() == {"m": None}


def test_an_adapter_is_prompted_with_its_own_template(server, folder, tuned):
    for name, files in (("tuned", "tuned"), ("m", "base")):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / files)
        rendered = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
        ids = server.post("/tokenize", json={"model": name, "messages": CHAT}).json()["tokens"]
        assert tokenizer.decode(ids).removeprefix("<s>") == rendered.removeprefix("<s>")
        reply = connect(server.url).chat.completions.create(model=name, messages=CHAT, max_tokens=1)
        assert reply.usage.prompt_tokens == len(ids)


def test_apply_serves_a_replaced_checkpoint_and_keeps_a_loaded_adapter(server, folder, tuned):
    before = best_logprob(server, "m")
    tiny.save(folder / "base", seed=5)
    assert apply(server, write(folder, model())) == [
        "replace m: the files of its model have changed",
        "keep the adapter tuned: only --prune removes it",
    ]
    assert before != best_logprob(server, "m") == expected_logprob(folder / "base")
    assert best_logprob(server, "tuned") == expected_logprob(folder / "base", folder / "tuned")


@pytest.mark.slow
def test_a_dry_run_notices_missing_files_and_a_failure_holds_up_no_other_model(server, folder, tuned):
    file = write(folder, model("absent", "absent.gguf"), model(lora_modules={"plain": "plain", "lost": "lost"}))
    for arguments, adapter_names in ((["--dry-run"], {"tuned"}), ([], {"tuned", "plain"})):
        result = server.run_cli("apply", file, "--prune", *arguments)
        assert result.returncode == 1
        assert "error: deploy absent: absent.gguf: no such file" in result.stderr
        assert "error: load the adapter lost for m: lost: no such file" in result.stderr
        assert "do not unload the adapter tuned" in result.stdout
        assert server.listed().keys() == {"m", *adapter_names}
    pruned = apply(server, write(folder, model(lora_modules={"plain": "plain"})), "--prune")
    assert pruned == ["unload the adapter tuned"]
    assert failures(server) == {}


@pytest.mark.slow
def test_apply_notices_a_changed_adapter_or_template_but_not_a_touched_file(server, folder):
    (folder / "chat.jinja").write_text("First")
    file = write(folder, model(chat_template="chat.jinja", lora_modules={"plain": "plain"}))
    apply(server, file)
    for path in ("base/model.safetensors", "plain/adapter_config.json", "chat.jinja"):
        (folder / path).touch()
    assert apply(server, file) == ["Nothing to change"]

    adapters.save(folder / "base", folder / "plain", seed=7)
    assert apply(server, file) == ["load the adapter plain for m"]
    assert best_logprob(server, "plain") == expected_logprob(folder / "base", folder / "plain")

    (folder / "chat.jinja").write_text("Second")
    assert apply(server, file) == ["replace m: the files of its chat_template have changed"]
    ids = server.post("/tokenize", json={"model": "m", "messages": CHAT}).json()["tokens"]
    assert "Second" in PreTrainedTokenizerFast.from_pretrained(folder / "base").decode(ids)


@pytest.mark.slow
def test_an_adapter_follows_a_renamed_base_and_moves_to_an_earlier_one(server, folder):
    with_adapter = {"lora_modules": {"plain": "plain"}}
    apply(server, write(folder, model(**with_adapter)), "--prune")
    assert apply(server, write(folder, model("n", **with_adapter)), "--prune") == ["deploy n", "undeploy m"]
    assert server.listed() == {"n": None, "plain": "n"}
    apply(server, write(folder, model(**with_adapter), model("n")), "--prune")
    assert server.listed() == {"m": None, "n": None, "plain": "m"}
    apply(server, write(folder, model("n", **with_adapter), model()), "--prune")
    assert server.listed() == {"m": None, "n": None, "plain": "n"}
    assert best_logprob(server, "plain") == expected_logprob(folder / "base", folder / "plain")


@pytest.mark.slow
def test_a_deploy_that_an_adapter_does_not_fit_fails_and_names_it(server, adapted, tmp_path):
    error = server.cli_error("deploy", tiny.save(tmp_path, num_hidden_layers=1), "--served-model-name", "n")
    assert "the adapter 'plain' cannot be loaded" in error
    assert server.listed()["plain"] == "n"


@pytest.mark.slow
def test_a_sleeping_models_entries_are_in_use(server, folder, asleep):
    def prune():
        command_line.output("store", "prune", "--store", folder / "store")
        found = json.loads(command_line.output("store", "ls", "--json", "--store", folder / "store"))
        return [entry["in_use"] for entry in found["entries"]]

    assert prune() == [True, True]
    server.controller.kill()
    wait_until(lambda: server.run_cli("status").returncode == 0)
    assert prune() == [True, True]
    server.cli("unload-adapter", "plain")
    assert prune() == [True]


@pytest.mark.slow
def test_an_adapter_that_changes_while_its_base_sleeps_fails_alone_until_it_is_restored(
    server, folder, asleep, tmp_path
):
    kept = shutil.copytree(folder / "plain", tmp_path / "kept")
    adapters.save(folder / "base", folder / "plain", seed=8)
    shutil.rmtree(folder / "store")
    with pytest.raises(openai.APIError, match="has changed since it was loaded"):
        best_logprob(server, "plain")
    assert best_logprob(server, "n") == expected_logprob(folder / "base")
    wait_until(lambda: not server.replicas("n"))
    assert "has changed since it was loaded" in failures(server)["plain"]
    assert (server.listed(), server.health()) == ({"n": None}, 200)

    shutil.copytree(kept, folder / "plain", dirs_exist_ok=True)
    body = {"model": "plain", "prompt": "a", "max_tokens": 1}
    wait_until(lambda: server.post("/v1/completions", json=body).is_success, pause=0.5)
    assert best_logprob(server, "plain") == expected_logprob(folder / "base", kept)
    assert failures(server) == {}


@pytest.mark.slow
def test_a_model_that_cannot_wake_keeps_its_cause_once_it_sleeps_again(server, folder, asleep):
    tiny.save(folder / "base", seed=6)
    shutil.rmtree(folder / "store")
    with pytest.raises(openai.APIError, match="has changed since it was deployed"):
        best_logprob(server, "n")
    wait_until(lambda: not server.replicas("n"))
    assert "has changed since it was deployed" in server.cli("status")


@pytest.mark.slow
def test_an_adapters_own_end_token_ends_a_reply_under_a_grammar(server, tmp_path):
    base = scripted.save(tmp_path / "base")
    adapter = adapters.save_with_infill_template(base, tmp_path / "adapter")
    server.cli("deploy", base, "--served-model-name", "s", "--max-model-len", 256, "--lora-modules", f"a={adapter}")
    request = {
        "messages": CHAT,
        "temperature": 0,
        "max_tokens": 8,
        "extra_body": {"structured_outputs": {"regex": "[ -~]*"}},
    }
    # The worker gets the base's vocabulary first.
    connect(server.url).chat.completions.create(model="s", **request)
    [choice] = connect(server.url).chat.completions.create(model="a", **request).choices
    assert (choice.message.content, choice.finish_reason) == ("a + b", "stop")


@pytest.mark.slow
def test_a_new_admin_key_in_the_file_is_named_although_the_mesh_refuses_it(folder):
    file = write(folder, model(), admin_key="first")
    with launch_command("serve", "--config", file, "--store", folder / "store") as keyed:
        assert apply(keyed.wait(), file) == ["Nothing to change"]
        assert "another admin_key than" in keyed.cli_error("apply", write(folder, model(), admin_key="second"))
