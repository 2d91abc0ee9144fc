"""How `serve` ends: on a signal, when Ray dies, and when it cannot start."""

import os
import signal
import socket
import subprocess

import openai
import pytest

from tests.support import command_line
from tests.support.server import command, is_alive, launch, wait_until
from tests.support.traffic import connect, disturbed, text

FREE_PORTS = ("--port", 0, "--grpc-port", 0)
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}


def ctrl_c(process):
    """Signals the whole process group, as a terminal does."""
    os.killpg(process.pid, signal.SIGINT)


def test_ctrl_c_ends_open_streams_and_leaves_no_process(long_model):
    with launch(long_model, "--served-model-name", "m") as server:
        stream = connect(server.wait().url).completions.create(**ENDLESS)
        next(stream)  # The opening chunk comes before the request has a worker.
        next(stream)
        processes = server.descendants()
        printed = server.messages
        assert server.worker in processes
        ctrl_c(server.process)
        with pytest.raises(openai.APIError, match="worker stopped"):
            list(stream)
        assert server.process.wait(60) == 0
        assert [process for process in processes if is_alive(process)] == []
        assert server.messages == printed


def test_sigterm_lets_open_streams_finish_and_leaves_no_process(long_model):
    with launch(long_model, "--served-model-name", "m") as server:
        whole = text(server.wait().url, 3000)
        processes = server.descendants()
        printed = server.messages

        def stop():
            server.process.terminate()
            wait_until(lambda: server.health() == 503)
            with pytest.raises(openai.InternalServerError, match="stopping"):
                text(server.url)

        assert disturbed(server.url, 3000, stop) == whole
        assert server.process.wait(60) == 0
        assert [process for process in processes if is_alive(process)] == []
        assert server.messages == printed


def test_ctrl_c_while_ray_starts_leaves_no_process(long_model):
    with launch(long_model) as server:
        wait_until(lambda: len(server.descendants()) >= 3)
        processes = server.descendants()
        ctrl_c(server.process)
        assert server.process.wait(60) == 0
        assert [process for process in processes if is_alive(process)] == []
        assert "Traceback" not in server.output


def test_after_sigkill_the_children_exit_by_themselves(long_model):
    with launch(long_model) as server:
        processes = server.wait().descendants()
        assert server.worker in processes
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, processes)), seconds=60)


@pytest.mark.parametrize("name", ["raylet", pytest.param("gcs_server", marks=pytest.mark.slow)])
def test_the_death_of_ray_is_one_line_and_status_one(long_model, name):
    with launch(long_model) as server:
        processes = server.wait().descendants()
        printed = server.messages
        next(process for process in processes if process.name() == name).kill()
        assert server.process.wait(60) == 1
        assert server.messages[len(printed) :] == [
            f"error: Ray's {name} died, and the mesh cannot run without it; start it again"
        ]
        wait_until(lambda: not any(map(is_alive, processes)), seconds=60)


@pytest.mark.slow
def test_a_start_of_ray_that_fails_is_tried_again(long_model):
    with launch(long_model, "--served-model-name", "m") as server:
        wait_until(lambda: [process for process in server.descendants() if process.name() == "raylet"])[0].kill()
        assert text(server.wait().url)
        assert "Traceback" not in server.output


def fails(*arguments):
    """Runs `serve` in a process of its own, and gives the one line with which it fails."""
    result = subprocess.run(command("serve", *FREE_PORTS, *arguments), capture_output=True, text=True)
    # The log's lines begin with their time.
    [line] = [line for line in result.stderr.splitlines() if not line.startswith(("Converting", "20"))]
    assert result.returncode == 1
    return line


def test_a_missing_file_is_one_line_and_status_one(tmp_path):
    assert fails(tmp_path / "absent.gguf").startswith(f"error: {tmp_path}/absent.gguf: no such file")


def test_a_bad_option_is_one_line_and_status_one(llama):
    [line] = command_line.error("serve", llama, "--threads", 0, *FREE_PORTS).splitlines()
    assert "threads: input should be greater than or equal to 1" in line


def test_a_model_that_does_not_load_is_one_line_and_status_one(llama):
    assert "beyond the model's context of 1024" in fails(llama, "--max-model-len", 5000)


@pytest.mark.slow
def test_a_file_that_is_no_model_is_one_line_and_status_one(tmp_path):
    (tmp_path / "text.gguf").write_text("hello")
    assert "text.gguf is not a GGUF file" in fails(tmp_path / "text.gguf")


@pytest.mark.parametrize("flag", ["--port", pytest.param("--grpc-port", marks=pytest.mark.slow)])
def test_a_port_in_use_is_one_line_and_status_one(llama, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert fails(llama, flag, port) == f"error: port {port} on 127.0.0.1 is in use; choose another with {flag}"


def test_a_ray_cluster_that_is_not_there_is_one_line_and_status_one(llama):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "no Ray cluster answers" in fails(llama, "--ray-address", f"127.0.0.1:{closed.getsockname()[1]}")
