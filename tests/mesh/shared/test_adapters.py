"""`load-adapter` and `unload-adapter`."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.traffic import LONG, connect, stream, text


def test_adapters_come_and_go_while_they_stream(server, files, texts):
    assert len(set(texts.values())) == 3
    assert server.listed() == {"m": None, "a": "m", "rare": None}
    server.cli("load-adapter", "m", "b", "b", cwd=files)
    assert f"b adapts m: {files / 'b'}" in server.cli("status")
    assert connect(server.url).completions.create(model="b", prompt="a").model == "b"

    streams = {name: stream(server.url, LONG, name) for name in "mab"}
    firsts = {name: next(pieces) for name, pieces in streams.items()}
    with ThreadPoolExecutor() as pool:
        rests = pool.map("".join, streams.values())
        server.workers("m")[0].kill()
        server.cli("unload-adapter", "b")
        assert {name: firsts[name] + rest for name, rest in zip(firsts, rests, strict=True)} == texts
    with pytest.raises(openai.NotFoundError):
        text(server.url, model="b")


def test_a_bad_adapter_is_refused_and_changes_nothing(server, files, long_model):
    before = server.listed()
    assert "is taken" in server.cli_error("load-adapter", "rare", "a", files / "b")
    assert "is taken" in server.cli_error(
        "deploy", long_model, "--lora-modules", f"c={files / 'a'}", f"m={files / 'b'}"
    )
    assert "is no adapter" in server.cli_error("load-adapter", "m", "c", long_model)
    assert "is not loaded; these are: a" in server.cli_error("unload-adapter", "c")
    assert server.listed() == before
