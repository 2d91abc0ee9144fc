"""Processes of a running mesh are killed and frozen."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.server import is_alive, launch, wait_until
from tests.support.traffic import LONG, connect, disturbed, stream, text


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    folder = shutil.copytree(long_model, tmp_path_factory.mktemp("mesh") / "model")
    with launch(folder, "--served-model-name", "m", "--tensor-parallel-size", 2) as launched:
        launched.wait()
        # Every restart in these tests has to do without the checkpoint.
        (folder / "model.safetensors").unlink()
        yield launched


@pytest.fixture(scope="module")
def whole(server):
    return text(server.url, LONG)


def ranks(server):
    """The ready replica's processes. One that was just killed is listed until the controller notices."""

    def running():
        with contextlib.suppress(psutil.NoSuchProcess):
            ready = [replica for replica in server.replicas() if replica["state"] == "ready"]
            return [psutil.Process(rank["pid"]) for replica in ready for rank in replica["ranks"]]

    return wait_until(running)


def spares(server):
    workers = set()
    for process in server.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("ray::Worker") and is_alive(process):
                workers.add(process)
    return workers - set(ranks(server))


@contextlib.contextmanager
def stopped_thread(thread_id):
    """Only a debugger can stop one thread. This one holds it until its process is killed."""
    seize = 0x4206
    interrupt = 0x4207
    code = f"""if True:
        import ctypes, os
        ptrace = ctypes.CDLL(None).ptrace
        print(ptrace({seize}, {thread_id}, None, None) or ptrace({interrupt}, {thread_id}, None, None), flush=True)
        while os.WIFSTOPPED(os.waitpid({thread_id}, 0x40000000)[1]):
            pass"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as debugger:
        try:
            if int(debugger.stdout.readline()):
                pytest.skip("this user may not debug other processes")
            yield
        finally:
            debugger.kill()


def assert_the_group_is_rebuilt_and_the_stream_goes_on(server, whole, victim, number):
    before = ranks(server)

    def disturb():
        victim.send_signal(number)
        wait_until(lambda: server.health() == 503, pause=0)

    assert disturbed(server.url, LONG, disturb) == whole
    assert not set(ranks(server)) & set(before)
    wait_until(lambda: not any(map(is_alive, before)))


def test_warm_spares_take_over_even_while_the_loader_is_away(server, whole):
    wait_until(lambda: len(spares(server)) == 2)
    warm = spares(server)
    victim = ranks(server)[0]
    loader = psutil.Process(server.status()["loaders"][0]["pid"])
    loader.suspend()
    assert disturbed(server.url, LONG, victim.kill) == whole
    loader.kill()
    assert set(ranks(server)) == warm
    wait_until(lambda: any(successor["pid"] != loader.pid for successor in server.status()["loaders"]))


def test_a_crashed_rank_rebuilds_the_group_and_its_last_words_reach_the_log(server, whole):
    victim = ranks(server)[1]
    assert_the_group_is_rebuilt_and_the_stream_goes_on(server, whole, victim, signal.SIGSEGV)
    cause = f"rank 1 (pid {victim.pid}) crashed: Segmentation fault"
    line = re.escape(f"A replica of 'm' is restarting: {cause}. Its last words:")
    wait_until(lambda: re.search(line + r"\n\S+   \| Fatal", server.output))
    assert cause in server.cli("status")


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_killed_or_frozen_rank_rebuilds_the_group(server, whole, rank, number):
    assert_the_group_is_rebuilt_and_the_stream_goes_on(server, whole, ranks(server)[rank], number)


def test_a_tool_call_with_penalties_and_logprobs_survives_a_resumed_stream(server):
    digits = {"type": "object", "properties": {"n": {"type": "string", "pattern": "^[0-9]{1500}$"}}, "required": ["n"]}
    request = {
        "model": "m",
        "messages": [{"role": "user", "content": "Go"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": digits}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "seed": 1,
        "frequency_penalty": 0.5,
        "logprobs": True,
    }
    [expected] = connect(server.url).chat.completions.create(**request).choices
    victim = ranks(server)[0]
    restarts = server.metrics()["replica_restarts_total"]
    parts = []
    scores = []
    for chunk in connect(server.url).chat.completions.create(**request, stream=True):
        parts += [call.function.arguments for call in chunk.choices[0].delta.tool_calls or []]
        scores += chunk.choices[0].logprobs.content
        if len(parts) == 20 and is_alive(victim):
            assert server.load_of(victim).running == 1
            victim.kill()
    assert "".join(parts) == expected.message.tool_calls[0].function.arguments
    assert scores == expected.logprobs.content
    assert len(json.loads("".join(parts))["n"]) == 1500
    assert server.metrics()["replica_restarts_total"] == restarts + 1


def test_a_new_controller_takes_over_the_same_workers(server, whole):
    before = ranks(server)
    controller = server.controller
    assert disturbed(server.url, LONG, controller.kill) == whole
    assert server.controller.pid != controller.pid
    assert ranks(server) == before


def test_a_stream_survives_the_loss_of_the_controller_and_a_rank_at_once(server, whole):
    victims = [server.controller, ranks(server)[1]]

    def kill_both():
        for victim in victims:
            victim.kill()

    assert disturbed(server.url, LONG, kill_both) == whole


@pytest.mark.slow
def test_a_request_fails_only_after_crashes_in_quarantine_and_others_survive(server):
    """Whenever the long prompt has begun to fill a worker's pages, that worker is killed."""
    kills = 0
    innocent = stream(server.url, 2 * LONG)
    begun = next(innocent)
    with ThreadPoolExecutor() as pool:
        deadly = pool.submit(connect(server.url).completions.create, model="m", prompt=[7] * 60_000)
        while not deadly.done():
            leader = ranks(server)[0]
            wait_until(lambda leader=leader: deadly.done() or server.load_of(leader).used_pages > 300)
            if not deadly.done():
                leader.kill()
                kills += 1
                wait_until(lambda leader=leader: leader not in ranks(server))
        with pytest.raises(openai.InternalServerError, match="times while it ran alone"):
            deadly.result()
    # A kill during one of the other stream's steps does not count against the request.
    assert kills >= 3
    assert begun + "".join(innocent) == text(server.url, 2 * LONG)


@pytest.mark.slow
def test_a_step_that_hangs_in_a_living_process_is_noticed(server, whole):
    text(server.url, LONG)
    follower = ranks(server)[1]
    engine_thread = max(follower.threads()[1:], key=lambda thread: thread.user_time + thread.system_time)
    with stopped_thread(engine_thread.id):
        assert text(server.url, LONG) == whole
    assert "made no progress in a step" in server.replicas()[0]["last_restart_cause"]


@pytest.mark.slow
def test_a_frozen_controller_loader_and_spare_are_replaced(server, whole):
    status = server.status()
    before = ranks(server)
    wait_until(lambda: len(spares(server)) == 2)
    services = [psutil.Process(service["pid"]) for service in (status["controller"], *status["loaders"])]
    frozen = [*services, *spares(server)]
    for process in frozen:
        process.suspend()
    assert text(server.url, LONG) == whole
    wait_until(lambda: not any(map(is_alive, frozen)))
    wait_until(lambda: f"The controller (pid {frozen[0].pid}) stopped answering, and was restarted" in server.output)
    assert ranks(server) == before


@pytest.mark.slow
def test_a_controller_that_freezes_before_its_first_answer_is_replaced(server):
    def controllers():
        living = filter(is_alive, server.descendants())
        return {process for process in living if process.name().startswith("ray::Control")}

    [old] = controllers()
    old.kill()
    [new] = wait_until(lambda: controllers() - {old}, pause=0)
    # Ray needs a moment to count it as started.
    time.sleep(0.5)
    new.suspend()
    wait_until(lambda: not is_alive(new))
    wait_until(lambda: controllers() - {old, new})


def test_a_loaders_last_words_reach_the_log(server):
    loader = psutil.Process(wait_until(lambda: server.status()["loaders"])[0]["pid"])
    # Its watchdog has to have seen it once, and looks every second.
    time.sleep(2)
    loader.send_signal(signal.SIGABRT)
    wait_until(lambda: f"The loader (pid {loader.pid}) crashed: Aborted, and was restarted. Its last" in server.output)


def test_no_task_was_left_behind_or_failed(server):
    assert [line for line in server.messages if re.match(r"Task |The task that", line)] == []
