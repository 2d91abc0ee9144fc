"""Variables, placeholders, empty guards and relative paths, in mesh files and in the commands that start a mesh."""

import re
from pathlib import Path

import pytest

from quantmesh import QuantmeshError
from quantmesh.cli import app, serve
from quantmesh.mesh import on_cluster
from quantmesh.mesh.guard_checks import mesh_options
from quantmesh.mesh.mesh_file import open_mesh_file

GUARDS = ["api_key", "admin_key", "ssl_certfile", "ssl_keyfile", "model_root"]


@pytest.fixture
def read(tmp_path):
    def read_text(text, flags=None, **more):
        (tmp_path / "mesh.yaml").write_text(text if "models:" in text else f"models: [a]\n{text}\n")
        return open_mesh_file(tmp_path / "mesh.yaml", flags or {}, **more)

    return read_text


@pytest.fixture(params=["serve", "serve --config", "gateway", "deploy", "apply"])
def start(request, tmp_path, monkeypatch):
    """Runs each command that opens a public port, up to where it would. It gives the mesh's options."""
    (file := tmp_path / "mesh.yaml").write_text("models: [owner/model]\n")
    arguments = {
        "serve": ["serve", "owner/model"],
        "serve --config": ["serve", "--config", file],
        "gateway": ["gateway"],
        "deploy": ["deploy", "owner/model", "--ray-address", "auto"],
        "apply": ["apply", file, "--ray-address", "auto"],
    }[request.param]
    started = []

    async def record(*given, **_):
        started.extend(argument for argument in given if hasattr(argument, "api_key"))

    for module, name in [(serve, "serve"), (serve, "gateway"), (on_cluster, "deploy"), (on_cluster, "apply")]:
        monkeypatch.setattr(module, name, record)

    def run(**variables):
        started.clear()
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            root, line = app.prepare(list(map(str, arguments)))
            root(line.arguments, standalone_mode=False)
        return started.pop(0)

    return run


@pytest.mark.parametrize("variable", ["QUANTMESH_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"])
def test_a_key_in_any_servers_variable_guards_the_mesh_and_an_empty_one_stops_it(start, variable):
    assert start(**{variable: "sk-1"}).api_key == {"key-1": "sk-1"}
    with pytest.raises(QuantmeshError, match=f"{variable} is set, and empty"):
        start(**{variable: ""})
    with pytest.raises(QuantmeshError, match="is a placeholder"):
        start(**{variable: "$(TEAM_KEY)"})


def test_only_llama_servers_variable_lists_keys_with_commas_and_none_does_with_spaces(start):
    assert list(start(LLAMA_API_KEY="a,b").api_key.values()) == ["a", "b"]
    assert list(start(QUANTMESH_API_KEY="a,b").api_key.values()) == ["a,b"]
    with pytest.raises(QuantmeshError, match="no spaces"):
        start(QUANTMESH_API_KEY="correct horse")


def test_a_placeholder_is_no_secret_for_a_mesh(start):
    with pytest.raises(QuantmeshError, match=r"QUANTMESH_MESH_SECRET: .* is a placeholder"):
        start(QUANTMESH_MESH_SECRET="${SECRET}")


def test_the_links_to_kubernetes_services_are_no_ports(start):
    mesh = start(QUANTMESH_PORT="tcp://10.0.0.7:8001", QUANTMESH_GRPC_PORT="tcp://10.0.0.8:50052")
    assert (mesh.port, mesh.grpc_port) == (8000, 50051)
    assert start(QUANTMESH_PORT="8001").port == 8001


def test_the_meshs_own_key_wins_over_another_servers(read, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "foreign")
    assert read("api_key: written").mesh.api_key == {"key-1": "written"}
    monkeypatch.setenv("QUANTMESH_API_KEY", "variable\n")
    assert read("api_key: written").mesh.api_key == {"key-1": "variable"}
    overridden = read("api_key: written", {"api_key": "flag"})
    assert (overridden.mesh.api_key, overridden.written.api_key) == ({"key-1": "flag"}, {"key-1": "written"})


def test_llama_servers_certificate_is_taken(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_SSL_CERT_FILE", "/chain.pem")
    monkeypatch.setenv("LLAMA_ARG_SSL_KEY_FILE", "/key.pem")
    mesh = mesh_options({})
    assert (mesh.ssl_certfile, mesh.ssl_keyfile) == ("/chain.pem", "/key.pem")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LLAMA_API_KEY": "a", "VLLM_API_KEY": "b"}, "VLLM_API_KEY and LLAMA_API_KEY differ"),
        ({"LLAMA_ARG_API_KEY_FILE": "keys.txt"}, "LLAMA_ARG_API_KEY_FILE is not read"),
    ],
)
def test_foreign_keys_that_cannot_be_honoured_are_refused(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(QuantmeshError, match=message):
        mesh_options({})


@pytest.mark.parametrize("guard", GUARDS)
def test_an_empty_guard_is_an_error_wherever_it_is_given(read, monkeypatch, guard):
    for empty in ("", "#x7", "&x7", "''", "' '", "null"):
        with pytest.raises(QuantmeshError, match=f"{guard}: it is empty in the file"):
            read(f"{guard}: {empty}")
    with pytest.raises(QuantmeshError, match=f"{guard}: it is empty"):
        mesh_options({guard: ""})
    monkeypatch.setenv(f"QUANTMESH_{guard.upper()}", "")
    with pytest.raises(QuantmeshError, match="is set, and empty"):
        mesh_options({})


@pytest.mark.parametrize("key", ["two words", "clé", "12345", "[a, b c]"])
def test_the_error_about_a_malformed_key_does_not_show_it(read, key):
    with pytest.raises(QuantmeshError, match="api_key: ") as caught:
        read(f"api_key: {key}")
    assert key not in str(caught.value)


def test_variables_are_expanded_in_every_value(read, monkeypatch):
    for name, value in {"KEY": "#$a:{b}", "PORT": "8123", "ORG": "owner", "BITS": "6"}.items():
        monkeypatch.setenv(name, value)
    (plain, rounded), mesh, _ = read(
        """
        api_key: ${KEY}
        admin_key: pa$$word$${KEY}
        port: ${PORT}
        allowed_origins: ["https://${ORG}.example"]
        models:
          - ${ORG}/plain
          - model: ${ORG}/rounded
            quant_kwargs:
              num_bits: ${BITS}
              ignore: ["re:.*gate$"]
            lora_modules: ["sql=${ORG}/sql"]
            chat_template: "Pay ${{ price }} to ${ORG}"
        """
    )
    assert (mesh.api_key, mesh.admin_key) == ({"key-1": "#$a:{b}"}, "pa$$word${KEY}")
    assert (mesh.port, mesh.allowed_origins) == (8123, ("https://owner.example",))
    assert (plain.name, rounded.model, rounded.lora_modules) == ("owner/plain", "owner/rounded", {"sql": "owner/sql"})
    assert rounded.quant_kwargs == {"num_bits": 6, "ignore": ["re:.*gate$"]}
    assert rounded.chat_template == "Pay ${{ price }} to ${ORG}"


def test_a_variable_that_is_unset_or_empty_is_an_error(read, monkeypatch):
    monkeypatch.delenv("ROOT", raising=False)
    with pytest.raises(QuantmeshError, match="model_root: the variable ROOT is not set"):
        read("model_root: ${ROOT}/")
    monkeypatch.setenv("ROOT", "")
    with pytest.raises(QuantmeshError, match="model_root: the variable ROOT is empty"):
        read("model_root: ${ROOT}/")


@pytest.mark.parametrize(
    "spelling",
    [
        *"$key %key% os.environ/key os.environ['key'] $(key) $env:key env:key {env:key} <key> sk-$key".split(),
        *("{{ key }}", "${{ secrets.key }}", "${key:-default}", "${env:key}", "${ key }", "${key"),
    ],
)
def test_another_spelling_of_a_variable_is_refused_with_the_right_one(read, monkeypatch, spelling):
    monkeypatch.setenv("key", "set")
    for text in (f'api_key: "{spelling}"', f'models: ["{spelling}"]'):
        with pytest.raises(QuantmeshError, match=re.escape("is not expanded; write ${key}")):
            read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: [{model: ${ORG}/a}]", "needs quotes"),
        ("```yaml\nmodels: [a]\n```", "belong to Markdown"),
        ("# Pasted\nport:\u00a08000\nmodels: [a]", "line 2 has a no-break space"),
        ("models:\n\t- a", "not with tabs"),
    ],
)
def test_a_slip_in_typing_or_pasting_is_named(read, text, cause):
    with pytest.raises(QuantmeshError, match=f"not valid YAML.*{cause}"):
        read(text)


def test_relative_paths_mean_the_same_from_every_working_folder(tmp_path, monkeypatch):
    folder = tmp_path / "team"
    elsewhere = tmp_path / "elsewhere"
    for root in (folder, elsewhere):
        (root / "models/chat").mkdir(parents=True)
        for name in ("tokenizer.json", "chat.jinja", "draft.gguf", "sql.gguf", "text.txt"):
            (root / name).touch()
        (root / "plan.yaml").write_text(f"{{calibration: text.txt, ignore: [{root.name}]}}")
    (tmp_path / "link").symlink_to(folder)
    (folder / "mesh.yaml").write_text(
        """
        model_root: models
        ssl_certfile: tls/chain.pem
        models:
          - owner/hub
          - model: models/chat
            tokenizer: tokenizer.json
            chat_template: ./chat.jinja
            quant_kwargs: plan.yaml
            speculative_config: model=draft.gguf
            lora_modules: [sql=../team/sql.gguf]
        """
    )
    for working_folder, file in [(folder, "mesh.yaml"), (elsewhere, "../team/mesh.yaml"), (tmp_path, "link/mesh.yaml")]:
        monkeypatch.chdir(working_folder)
        (hub, chat), mesh, _ = open_mesh_file(Path(file), {}, is_applied=True)
        assert (hub.model, chat.name, chat.quant_kwargs["ignore"]) == ("owner/hub", "models/chat", ["team"])
        paths = [mesh.model_root, mesh.ssl_certfile, chat.model, chat.tokenizer, chat.chat_template]
        paths += [chat.calibration, chat.speculation.model, chat.lora_modules["sql"]]
        names = "models tls/chain.pem models/chat tokenizer.json chat.jinja text.txt draft.gguf sql.gguf".split()
        assert paths == [str(folder / name) for name in names]


def test_a_stored_file_with_paths_from_the_working_folder_still_starts_and_is_told_its_fix(
    read, tmp_path, monkeypatch, caplog
):
    (tmp_path / "work/models/chat").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    assert read("models: [models/chat]").models[0].model == str(tmp_path / "work/models/chat")
    assert "write work/models/chat" in caplog.text
    with pytest.raises(QuantmeshError, match="write work/models/chat"):
        read("models: [models/chat]", is_applied=True)


@pytest.mark.parametrize("line", ["admin-key-on-loopback: true", "admin_key_on_loopback: false"])
def test_a_stored_file_with_the_retired_loopback_option_opens(read, line):
    assert read(f"admin_key: k\n{line}").mesh == read("admin_key: k").mesh


def test_the_retired_loopback_option_still_shows_that_a_key_was_meant(read):
    with pytest.raises(QuantmeshError, match="it needs an admin_key"):
        read("admin_key_on_loopback: true")
