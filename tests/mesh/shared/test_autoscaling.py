"""A model that sleeps when it is idle, and whose replicas follow its queue."""

from concurrent.futures import ThreadPoolExecutor

from quantmesh import Client, SamplingParams
from tests.support.server import is_alive, wait_until
from tests.support.traffic import LONG, connect, stream, text

ENDLESS = {"model": "rare", "prompt": "a", "max_tokens": 90_000, "stream": True, "extra_body": {"ignore_eos": True}}


def wait_for_sleep(server):
    wait_until(lambda: not server.replicas("rare"))


def test_an_idle_model_sleeps_stays_listed_and_wakes(server, texts):
    wait_for_sleep(server)
    assert server.health() == 200
    assert "rare" in server.listed()
    assert server.metrics()["model_asleep"] == 1
    assert "asleep" in server.cli("status")
    assert server.post("/tokenize", json={"model": "rare", "prompt": "a"}).json()["count"] == 1
    assert server.model_status("rare")["asleep"]

    wakes = server.metrics()["model_wakes_total"]
    pieces = stream(server.url, LONG, "rare")
    first = next(pieces)
    [worker] = server.workers("rare")
    assert first + "".join(pieces) == texts["m"]
    wait_until(lambda: not is_alive(worker))
    assert server.metrics()["model_wakes_total"] == wakes + 1


def test_the_count_follows_the_queue_and_drains_before_it_shrinks(server, texts, restore_options):
    server.cli("scale", "rare", "--replicas", 1, "--min-replicas", 0, "--max-replicas", 2)
    endless_streams = [connect(server.url).completions.create(**ENDLESS) for _ in range(2)]
    wait_until(lambda: len(server.workers("rare")) == 2)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(text, server.url, LONG, "rare")
        wait_until(lambda: server.metrics()["queue_length"] == 3)
        for endless in endless_streams:
            endless.close()
        assert queued.result() == texts["m"]
    wait_for_sleep(server)


def test_a_sleeping_model_takes_an_adapter_and_a_new_controller_keeps_it(server, files, texts):
    wait_for_sleep(server)
    server.cli("load-adapter", "rare", "b", files / "b")
    assert server.model_status("rare")["asleep"]
    server.controller.kill()
    with Client(server.grpc_address) as client:
        [result] = client.generate("The", SamplingParams(max_tokens=LONG, seed=1, ignore_eos=True), model="b")
    assert result.outputs[0].text == texts["b"]
