from pathlib import Path

import pytest

from quantmesh import LLM, Client, QuantmeshError, SamplingParams
from quantmesh.mesh.mesh_file import open_mesh_file
from tests.support import command_line
from tests.support.server import launch, wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)


def test_models_from_a_file_are_served_with_their_own_overrides(llama, tmp_path):
    (tmp_path / "mesh.yaml").write_text(
        f"""
        port: 1  # the flag wins
        models:
          - {{model: {llama}, served-model-name: dense}}
          - model: {llama}
            served_model_name: small
            quantization: rtn
            quant_kwargs:
              num_bits: 3
              ignore: [lm_head]
        """
    )
    with launch(f"--config={tmp_path / 'mesh.yaml'}") as server, Client(server.wait().grpc_address) as client:
        wait_until(lambda: server.health() == 200)
        answers = [client.generate("The", GREEDY, model=name)[0].outputs[0].token_ids for name in ("dense", "small")]
    with LLM(llama, quantization="rtn", quant_kwargs="num_bits=3,ignore=lm_head") as llm:
        assert answers[0] != answers[1] == llm.generate("The", GREEDY)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a", "expected options"),
        ("models: [", "not valid YAML"),
        ("modles: [a]", "no mesh option 'modles'; did you mean 'models'"),
        ("models: [a]\nthreads: 2", "no mesh option 'threads'; put it in a model"),
        ("models: []", "at least one model"),
        ("models: [a, {model: b, thread: 2}]", "model 2: there is no option 'thread'; did you mean 'threads'"),
        ("models: [a, a]", "model 2: the name 'a' is taken"),
        ("models: [a]\nmodels: [b]", "models is given twice"),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, text, message):
    (tmp_path / "mesh.yaml").write_text(text)
    with pytest.raises(QuantmeshError, match=f"mesh.yaml.*{message}"):
        open_mesh_file(tmp_path / "mesh.yaml", {})


def test_a_model_flag_beside_a_file_is_not_dropped():
    printed = command_line.error("serve", "--config", "mesh.yaml", "--threads", 1)
    assert printed == "error: with --config, threads belongs in the file, under its model\n"


def test_the_example_file_is_valid():
    models, _, _ = open_mesh_file(Path(__file__).parents[2] / "deploy" / "mesh.yaml", {})
    assert [(model.name, model.replicas, model.tensor_parallel_size) for model in models] == [
        ("chat", 2, 1),
        ("small", 1, 2),
    ]
