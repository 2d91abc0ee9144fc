"""A Hub that is at its rate limit, and says how long to wait."""

import email.utils
import threading
import time
from unittest import mock

import pytest

from quantmesh import QuantmeshError
from quantmesh.progress import LoadProgress
from quantmesh_loader import watchdog
from quantmesh_loader.job import LoadJob
from quantmesh_loader.progress import HUB_WAIT
from quantmesh_loader.sources import hub_waits
from quantmesh_loader.sources.source import find_model
from quantmesh_protos.options import ModelOptions, SourceOptions
from tests.support.hub import mock_hub, use_hub

ONE_SECOND = {"Retry-After": "1"}


@pytest.fixture
def refusals(llama, tmp_path, monkeypatch):
    """Maps a method and a path's end to the headers of the 429 that the next such request gets."""
    pending = {}

    def refuse(method, path):
        key = next((key for key in pending if key[0] == method and path.endswith(key[1])), None)
        return (429, pending.pop(key)) if key else None

    with mock_hub({"owner/tiny": llama}, refuse=refuse) as (address, _):
        use_hub(monkeypatch, address, tmp_path / "home")
        yield pending


@pytest.fixture
def slept(monkeypatch):
    """The seconds for which a load in this process has asked to wait. They are not waited out."""
    seconds = []

    class RecordingEvent(threading.Event):
        def wait(self, timeout=None):
            seconds.append(timeout)
            return self.is_set()

    monkeypatch.setattr(hub_waits, "threading", mock.Mock(wraps=threading, Event=RecordingEvent))
    return seconds


def find(scratch=None):
    """Gives the source, and the number of waits that were reported."""
    reports = []
    source = find_model(SourceOptions(model="owner/tiny"), lambda *report: reports.append(report), scratch)
    return source, sum(stage == HUB_WAIT and done == 0 for stage, done, _ in reports)


@pytest.mark.parametrize(
    ("request_", "headers", "only_headers"),
    [
        (("GET", "/revision/main"), ONE_SECOND, False),
        (("HEAD", "model.safetensors"), {"RateLimit": '"resolvers";r=0;t=0'}, False),
        (("GET", "model.safetensors"), {"Retry-After": email.utils.formatdate(0, usegmt=True)}, False),
        (("GET", "model.safetensors"), ONE_SECOND, True),
    ],
)
def test_any_request_waits_when_it_is_asked_to(llama, refusals, slept, tmp_path, request_, headers, only_headers):
    refusals[request_] = headers
    source, waits = find(tmp_path / "scratch" if only_headers else None)
    assert (waits, slept, refusals) == (1, [1], {})
    assert source.weights[0].read_bytes()[:10_000] == (llama / "model.safetensors").read_bytes()[:10_000]


def test_only_a_model_that_is_whole_in_the_cache_is_spared_the_wait(refusals, slept, tmp_path):
    find(tmp_path / "scratch")
    for expected in (1, 0):
        refusals["GET", "/revision/main"] = ONE_SECOND
        source, waits = find()
        assert (waits, refusals) == (expected, {})
        assert source.weights[0].is_file()
    assert slept == [1]


def test_a_wait_of_hours_is_refused_with_its_length(refusals):
    refusals["GET", "model.safetensors"] = {"Retry-After": email.utils.formatdate(time.time() + 90_000, usegmt=True)}
    with pytest.raises(QuantmeshError, match=r"status 429, and asks to wait for [89]\d,\d+ s; .*hf auth login"):
        find()


def test_a_wait_is_shown_once(capfd):
    with LoadProgress() as show:
        for waited, seconds in [(0, 2), (1, 2), (2, 2), (1, 70), (2, 70)]:
            show(HUB_WAIT, waited, seconds)
    assert capfd.readouterr().err == "Waiting for 2 s, as the Hub asks\nWaiting for 69 s, as the Hub asks\n"


@pytest.mark.slow
def test_the_watchdog_spares_a_load_that_waits_for_longer_than_it_may_idle(refusals, tmp_path):
    seconds = watchdog._IDLE_SECONDS + 15
    refusals["GET", "model.safetensors"] = {"Retry-After": str(seconds)}
    with LoadJob(ModelOptions(model="owner/tiny"), str(tmp_path / "store")) as job:
        events = list(job.events())
    assert events[-1].HasField("loaded")
    assert {event.progress.total_bytes for event in events if event.progress.stage == HUB_WAIT} == {seconds}
