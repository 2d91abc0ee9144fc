import asyncio
import shutil

import grpc
import pytest

from quantmesh import LLM, QuantmeshError
from quantmesh_loader.service import serve_loader
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime.channels import open_async_channel
from quantmesh_protos.runtime.keys import bearing
from quantmesh_protos.v1.loader_pb2 import LoadRequest
from quantmesh_protos.v1.loader_pb2_grpc import LoaderStub
from tests.support import tiny
from tests.support.compare import MATCH, relative_error

CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

    def __init__(self, depth=2, **others):
        super().__init__(**others | dict(num_hidden_layers=depth))

class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    def __init__(self, *arguments, **others):
        super().__init__(*arguments, **others)
        self.backend_tokenizer.normalizer = __import__("tokenizers").normalizers.Lowercase()
"""


@pytest.fixture
def folder(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "own.py").write_text(CODE.format(marker=str(tmp_path / "ran")))
    changes = {"model_type": "own", "num_hidden_layers": 9, "depth": 2, "auto_map": {"AutoConfig": "own.OwnConfig"}}
    tiny.edit_json(folder / "config.json", **changes)
    tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.OwnTokenizer"]})
    return folder


def test_a_checkpoints_classes_run_only_when_trusted(llama, folder, tmp_path):
    with pytest.raises(QuantmeshError, match=r"'own' is not supported.*--trust-remote-code"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()
    with LLM(folder, trust_remote_code=True) as llm:
        assert relative_error(llm.logits(tiny.TOKENS), tiny.logits(llama)) < MATCH
        upper, lower = llm.generate(["THE LIGHTHOUSE", "the lighthouse"])
    assert upper.prompt_token_ids == lower.prompt_token_ids


def test_a_request_may_ask_for_remote_code_but_cannot_grant_it(folder, tmp_path):
    async def ask():
        request = LoadRequest(options=ModelOptions(model=folder, trust_remote_code=True).model_dump_json())
        async with serve_loader("s", str(tmp_path / "store")) as address, open_async_channel(address) as channel:
            await LoaderStub(channel).Load(request, metadata=bearing("s")).read()

    with pytest.raises(grpc.RpcError, match="start it with --trust-remote-code"):
        asyncio.run(ask())
    assert not (tmp_path / "ran").exists()
