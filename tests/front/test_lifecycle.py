import os
import signal
import socket
import subprocess

import openai
import pytest

from tests.support import tiny
from tests.support.server import command, is_alive, launch, wait_until
from tests.support.traffic import connect, disturbed, text

ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("long"), max_position_embeddings=100_000)


def ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group


def test_ctrl_c_ends_open_streams_and_leaves_no_process(model):
    with launch(model, "--served-model-name", "m") as server:
        stream = connect(server.wait().url).completions.create(**ENDLESS)
        next(stream)  # The opening chunk comes before the request has a worker.
        next(stream)
        processes, printed = server.descendants(), server.messages
        assert server.worker in processes
        ctrl_c(server.process)
        with pytest.raises(openai.APIError, match="worker stopped"):
            list(stream)
        assert server.process.wait(60) == 0
        assert [process for process in processes if is_alive(process)] == []
        assert server.messages == printed


def test_sigterm_lets_open_streams_finish_and_leaves_no_process(model):
    with launch(model, "--served-model-name", "m") as server:
        whole = text(server.wait().url, 3000)
        processes, printed = server.descendants(), server.messages

        def stop():
            server.process.terminate()
            wait_until(lambda: server.health() == 503)
            with pytest.raises(openai.InternalServerError, match="stopping"):
                text(server.url)

        assert disturbed(server.url, 3000, stop) == whole
        assert server.process.wait(60) == 0
        assert [process for process in processes if is_alive(process)] == []
        assert server.messages == printed


def test_ctrl_c_while_ray_starts_leaves_no_process(model):
    with launch(model) as server:
        wait_until(lambda: len(server.descendants()) >= 3)
        processes = server.descendants()
        ctrl_c(server.process)
        assert server.process.wait(60) == 0
        assert [process for process in processes if is_alive(process)] == []
        assert "Traceback" not in server.output


def test_after_sigkill_the_children_exit_by_themselves(model):
    with launch(model) as server:
        processes = server.wait().descendants()
        assert server.worker in processes
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, processes)), seconds=60)


@pytest.mark.parametrize("name", ["raylet", pytest.param("gcs_server", marks=pytest.mark.slow)])
def test_the_death_of_ray_is_one_line_and_status_one(model, name):
    with launch(model) as server:
        processes, printed = server.wait().descendants(), server.messages
        next(each for each in processes if each.name() == name).kill()
        assert server.process.wait(60) == 1
        assert server.messages[len(printed) :] == [
            f"error: Ray's {name} died, and the mesh cannot run without it; start it again"
        ]
        wait_until(lambda: not any(map(is_alive, processes)), seconds=60)


@pytest.mark.slow
def test_a_start_of_ray_that_fails_is_tried_again(model):
    with launch(model, "--served-model-name", "m") as server:
        wait_until(lambda: [each for each in server.descendants() if each.name() == "raylet"])[0].kill()
        assert text(server.wait().url)
        assert "Traceback" not in server.output


def fails(*arguments):
    result = subprocess.run(command("serve", "--port", 0, "--grpc-port", 0, *arguments), capture_output=True, text=True)
    [line] = [line for line in result.stderr.splitlines() if not line.startswith("Converting")]
    assert result.returncode == 1
    return line


def test_a_bad_file_is_one_line_and_status_one(tmp_path):
    assert fails(tmp_path / "absent.gguf").startswith(f"error: {tmp_path}/absent.gguf: no such file")
    (tmp_path / "text.gguf").write_text("hello")
    assert "text.gguf is not a GGUF file" in fails(tmp_path / "text.gguf")


def test_a_bad_option_is_one_line_and_status_one(llama):
    assert "threads: input should be greater than or equal to 1" in fails(llama, "--threads", 0)
    assert "beyond the model's context of 1024" in fails(llama, "--max-model-len", 5000)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_one_line_and_status_one(llama, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert fails(llama, flag, port) == f"error: port {port} on 127.0.0.1 is in use; choose another with {flag}"


def test_a_ray_cluster_that_is_not_there_is_one_line_and_status_one(llama):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "no Ray cluster answers" in fails(llama, "--ray-address", f"127.0.0.1:{closed.getsockname()[1]}")
