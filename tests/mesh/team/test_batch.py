"""`quantmesh run-batch`."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support import command_line, weather
from tests.support.server import command, is_alive, wait_until
from tests.support.team import KEYS, post


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def write_completions(path, count, tokens=4):
    with path.open("w") as file:
        for number in range(count):
            # The prompts have few different words, since the tokenizer caches 10,000 of them in each of its threads.
            prompt = f"The {number // 300} {number % 300}"
            print(request(f"r{number}", model="m", prompt=prompt, max_tokens=tokens, ignore_eos=True), file=file)
    return path


def arguments(mesh, source, output):
    return ["run-batch", "-i", source, "-o", output, "--url", mesh.url, "--api-key", KEYS["nightly"]]


def read(output):
    return [json.loads(line) for line in output.read_text().splitlines()]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_line_gets_its_routes_reply_or_its_own_error(mesh, tmp_path, encoding, newline):
    good = {
        "chat": ("/v1/chat/completions", "choices", {"model": "scripted", "messages": weather.HELLO}),
        "text": ("/v1/completions", "choices", {"model": "m", "prompt": "K\u00f6ln \u2028", "seed": 1}),
        "embed": ("/v1/embeddings", "data", {"model": "embed", "input": ["a", "b"]}),
        "rank": ("/v1/rerank", "results", {"model": "rank", "query": "a", "documents": ["b", "a"]}),
    }
    bad = {
        "{not JSON": "not valid JSON",
        request("text", model="m", prompt="again"): "line 2 has the same",
        request("model", model="absent", prompt="a"): "does not exist",
        request("field", model="m", prompt="a", temperature=-1): "temperature",
        request("stream", model="m", prompt="a", stream=True): "stream",
        request("url", "@elsewhere/v1/completions"): "url: give one of",
        json.dumps({"url": "/v1/completions", "body": {}}): "custom_id",
    }
    lines = [*(request(name, url, **body) for name, (url, _, body) in good.items()), *bad, "", " "]
    (source := tmp_path / "in.jsonl").write_bytes(newline.join(lines).encode(encoding))
    assert "all 11 results; 7 are errors" in command_line.output(*arguments(mesh, source, tmp_path / "out"))
    results = sorted(read(tmp_path / "out"), key=lambda result: int(result["id"].split("_")[2]))
    for result, (name, (url, field, body)) in zip(results, good.items(), strict=False):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (name, None, 200)
        assert result["response"]["body"][field] == post(mesh, url, **body)[field]
    for result, words in zip(results[len(good) :], bad.values(), strict=True):
        assert words in result["error"]["message"]


def test_after_kills_each_line_is_answered_exactly_once(mesh, tmp_path):
    source = write_completions(tmp_path / "in.jsonl", 400)
    output = tmp_path / "out.jsonl"
    output.touch()
    for lines in (20, 150):
        with subprocess.Popen(command(*arguments(mesh, source, output)), stderr=subprocess.DEVNULL) as process:
            wait_until(lambda lines=lines: output.read_bytes().count(b"\n") > lines, pause=0.002)
            process.send_signal(signal.SIGSTOP)
            assert "another run-batch" in command_line.error(*arguments(mesh, source, output))
            process.kill()
        os.truncate(output, output.stat().st_size - 30)
    kept = output.read_text().splitlines()[:-1]
    assert f"{len(kept)} of them from an earlier run" in command_line.output(*arguments(mesh, source, output))
    assert output.read_text().splitlines()[: len(kept)] == kept
    assert sorted(result["custom_id"] for result in read(output)) == sorted(f"r{number}" for number in range(400))


def test_no_other_file_is_overwritten_or_mixed_with_results(mesh, tmp_path):
    source = write_completions(tmp_path / "in.jsonl", 2)
    command_line.output(*arguments(mesh, source, tmp_path / "earlier"))
    write_completions(source, 2, tokens=5)
    (tmp_path / "notes").write_text("no newline")
    for output in (source, tmp_path / "earlier", tmp_path / "notes"):
        before = output.read_bytes()
        assert "not a result of this input" in command_line.error(*arguments(mesh, source, output))
        assert output.read_bytes() == before
    assert "has no request" in command_line.error(*arguments(mesh, tmp_path / "notes", tmp_path / "new"))
    assert "answers 401" in command_line.error(*arguments(mesh, source, tmp_path / "new")[:-1], "wrong")
    assert not (tmp_path / "new").read_bytes()


def test_a_batch_with_its_own_model_computes_each_instruction_once(long_model, tmp_path):
    instructions = [[token] * 480 for token in (5, 6, 7)]
    prompts = [[*instructions[number % 3], 10 + number] for number in range(60)]
    lines = [request(str(number), prompt=prompt, max_tokens=2) for number, prompt in enumerate(prompts)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    options = ["--model", long_model, "--max-concurrency", 4, "--max-model-len", 512, "--threads", 1]
    subprocess.run(command("run-batch", "-i", source, "-o", tmp_path / "out", *options), check=True)
    usages = [result["response"]["body"]["usage"] for result in read(tmp_path / "out")]
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert sorted(cached) == [0] * 3 + [480] * 57
    # The lines of one instruction are neighbours, so that even a small cache keeps it for them.
    assert len({int(result["custom_id"]) % 3 for result in read(tmp_path / "out")[:15]}) == 1


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file_and_a_kill_leaves_nothing_running(llama, tmp_path):
    source = write_completions(tmp_path / "in.jsonl", 100_000, tokens=1)
    output = tmp_path / "out.jsonl"
    output.touch()
    line = command(
        "run-batch", "-i", source, "-o", output, "--model", llama, "--served-model-name", "m", "--threads", 1
    )
    with subprocess.Popen(line) as running:
        process = psutil.Process(running.pid)
        sizes = []
        for megabytes in (2, 36):
            wait_until(lambda megabytes=megabytes: output.stat().st_size > megabytes * 1e6, seconds=500, pause=0.2)
            family = [process, *process.children(recursive=True)]
            sizes.append(sum(member.memory_info().rss for member in family))
        process.kill()
    wait_until(lambda: not any(map(is_alive, family)))
    assert sizes[1] - sizes[0] < 30e6
    subprocess.run(line, check=True)
    ids = [result["custom_id"] for result in read(output) if not result["error"]]
    assert len(ids) == len(set(ids)) == 100_000
