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
from tests.support.traffic import connect, disturbed, stream, text

LONG = 1000


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    folder = shutil.copytree(long_model, tmp_path_factory.mktemp("mesh") / "model")
    with launch(folder, "--served-model-name", "m", "--tensor-parallel-size", 2) as launched:
        launched.wait()
        (folder / "model.safetensors").unlink()  # M3: no restart below can have read the checkpoint
        yield launched


@pytest.fixture(scope="module")
def whole(server):
    return text(server.url, LONG)


def ranks(server):
    """The ready replica's processes. One that was just killed is listed until the controller notices."""

    def running():
        with contextlib.suppress(psutil.NoSuchProcess):
            ready = [each for each in server.replicas() if each["state"] == "ready"]
            return [psutil.Process(rank["pid"]) for each in ready for rank in each["ranks"]]

    return wait_until(running)


def spares(server):
    workers = set()
    for each in server.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            if each.name().startswith("ray::Worker") and is_alive(each):
                workers.add(each)
    return workers - set(ranks(server))


@contextlib.contextmanager
def stopped_thread(thread_id):
    """Only a debugger can stop one thread. This one holds it until its process is killed."""
    seize, interrupt = 0x4206, 0x4207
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


@pytest.mark.parametrize(
    ("rank", "number"),
    [(0, signal.SIGKILL), (1, signal.SIGKILL), pytest.param(1, signal.SIGSTOP, marks=pytest.mark.slow)],
)
def test_m3_m8_a_lost_rank_rebuilds_the_group_and_the_stream_goes_on(server, whole, rank, number):
    before = ranks(server)

    def disturb():
        before[rank].send_signal(number)
        wait_until(lambda: server.health() == 503, pause=0)

    assert disturbed(server.url, LONG, disturb) == whole
    assert not set(ranks(server)) & set(before)
    wait_until(lambda: not any(map(is_alive, before)))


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
    victim, restarts = ranks(server)[0], server.metrics()["replica_restarts_total"]
    parts, scores = [], []
    for chunk in connect(server.url).chat.completions.create(**request, stream=True):
        parts += [call.function.arguments for call in chunk.choices[0].delta.tool_calls or []]
        scores += chunk.choices[0].logprobs.content
        if len(parts) == 20 and is_alive(victim):
            assert server.load_of(victim).running == 1
            victim.kill()
    assert ("".join(parts), scores) == (expected.message.tool_calls[0].function.arguments, expected.logprobs.content)
    assert len(json.loads("".join(parts))["n"]) == 1500
    assert server.metrics()["replica_restarts_total"] == restarts + 1


def test_a_warm_spare_takes_over(server, whole):
    warm = wait_until(lambda: len(spares(server)) == 2 and spares(server))
    assert disturbed(server.url, LONG, ranks(server)[0].kill) == whole
    assert set(ranks(server)) == warm


def test_workers_restart_while_the_loader_is_away(server, whole):
    loader = psutil.Process(server.status()["loaders"][0]["pid"])
    victim = ranks(server)[0]
    loader.suspend()
    assert disturbed(server.url, LONG, victim.kill) == whole
    loader.kill()
    wait_until(lambda: [each for each in server.status()["loaders"] if each["pid"] != loader.pid])


def test_a_new_controller_takes_over_the_same_workers(server, whole):
    before, controller = ranks(server), psutil.Process(server.status()["controller"]["pid"])
    assert disturbed(server.url, LONG, controller.kill) == whole
    assert server.status()["controller"]["pid"] != controller.pid
    assert ranks(server) == before

    successor = psutil.Process(server.status()["controller"]["pid"])
    assert disturbed(server.url, LONG, lambda: (successor.kill(), before[1].kill())) == whole


@pytest.mark.slow
def test_a_request_fails_only_after_two_crashes_in_quarantine_and_others_survive(server):
    """Whenever the long prompt has begun to fill a worker's pages, that worker is killed."""
    kills, innocent = 0, stream(server.url, 2 * LONG)
    begun = next(innocent)
    with ThreadPoolExecutor() as pool:
        deadly = pool.submit(connect(server.url).completions.create, model="m", prompt=[7] * 60_000)
        while not deadly.done():
            leader = ranks(server)[0]
            wait_until(lambda own=leader: deadly.done() or server.load_of(own).used_pages > 300)
            if not deadly.done():
                leader.kill()
                kills += 1
                wait_until(lambda own=leader: own not in ranks(server))
        with pytest.raises(openai.InternalServerError, match="crashed its worker twice"):
            deadly.result()
    assert kills >= 3  # a kill in one of the stream's own steps is not counted
    assert begun + "".join(innocent) == text(server.url, 2 * LONG)


@pytest.mark.slow
def test_a_step_that_hangs_in_a_living_process_is_noticed(server, whole):
    text(server.url, LONG)
    follower = ranks(server)[1]
    engine_thread = max(follower.threads()[1:], key=lambda thread: thread.user_time + thread.system_time)
    with stopped_thread(engine_thread.id):
        assert text(server.url, LONG) == whole
    assert "made no progress in a step" in server.replicas()[0]["last_restart_cause"]


def test_a_crash_is_named_in_status_and_its_last_words_reach_the_log(server, whole):
    victim = ranks(server)[1]
    assert disturbed(server.url, LONG, lambda: victim.send_signal(signal.SIGSEGV)) == whole
    cause = f"rank 1 (pid {victim.pid}) crashed: Segmentation fault"
    wait_until(lambda: f"A replica of 'm' is restarting: {cause}. Its last words:\n  | Fatal" in server.output)
    assert cause in server.admin("status")


@pytest.mark.slow
def test_a_frozen_controller_loader_and_spare_are_replaced(server, whole):
    status, before = server.status(), ranks(server)
    wait_until(lambda: len(spares(server)) == 2)
    frozen = [*(psutil.Process(each["pid"]) for each in (status["controller"], *status["loaders"])), *spares(server)]
    for each in frozen:
        each.suspend()
    assert text(server.url, LONG) == whole
    wait_until(lambda: not any(map(is_alive, frozen)))
    wait_until(lambda: f"The controller (pid {frozen[0].pid}) stopped answering, and was restarted" in server.output)
    assert ranks(server) == before


@pytest.mark.slow
def test_a_controller_that_freezes_before_its_first_answer_is_replaced(server):
    def controllers():
        return {each for each in server.descendants() if is_alive(each) and each.name().startswith("ray::Control")}

    [old] = controllers()
    old.kill()
    [new] = wait_until(lambda: controllers() - {old}, pause=0)
    time.sleep(0.5)  # for Ray to count it as started
    new.suspend()
    wait_until(lambda: not is_alive(new))
    wait_until(lambda: controllers() - {old, new})


def test_a_loaders_last_words_reach_the_log(server):
    loader = psutil.Process(wait_until(lambda: server.status()["loaders"])[0]["pid"])
    time.sleep(2)  # for its watchdog to have met it
    loader.send_signal(signal.SIGABRT)
    wait_until(lambda: f"The loader (pid {loader.pid}) crashed: Aborted, and was restarted. Its last" in server.output)


def test_no_task_was_left_behind_or_failed(server):
    assert [line for line in server.messages if re.match(r"Task |The task that", line)] == []
