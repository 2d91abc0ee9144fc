"""Which failures are tried again, how often, and after which delays."""

import asyncio
from unittest import mock

import pytest

from quantmesh_protos.runtime import retry
from quantmesh_protos.runtime.retry import Backoff


@pytest.fixture
def delays(monkeypatch):
    """The delays that were asked for. None of them is waited out."""
    asked = []
    monkeypatch.setattr(asyncio, "sleep", mock.AsyncMock(side_effect=asked.append))
    return asked


def test_a_backoff_doubles_up_to_its_longest_delay():
    assert [Backoff(0.25, 3).after(failures) for failures in (0, 1, 2, 3, 4, 5, 10**6)] == [0, 0.25, 0.5, 1, 2, 3, 3]


def test_an_operation_is_tried_until_it_succeeds(delays):
    failures = [KeyError("first"), KeyError("second")]
    operation = mock.AsyncMock(side_effect=[*failures, "result"])
    on_retry = mock.Mock()
    result = asyncio.run(retry.until_success(operation, retry_on=KeyError, delay=Backoff(1, 9), on_retry=on_retry))
    assert (result, delays) == ("result", [1, 2])
    assert on_retry.mock_calls == [mock.call(failures[0], 1), mock.call(failures[1], 2)]


def test_the_last_attempt_raises_its_error_without_a_delay(delays):
    operation = mock.AsyncMock(side_effect=[KeyError("first"), KeyError("second"), "result"])
    with pytest.raises(KeyError, match="second"):
        asyncio.run(retry.until_success(operation, retry_on=KeyError, delay=5, attempts=2))
    assert delays == [5]


def test_another_error_is_not_tried_again(delays):
    with pytest.raises(OSError, match="other"):
        asyncio.run(retry.until_success(mock.AsyncMock(side_effect=[OSError("other")]), retry_on=KeyError, delay=5))
    with pytest.raises(OSError, match="other"):
        asyncio.run(retry.repeat(mock.AsyncMock(side_effect=[OSError("other")]), ignore=(KeyError,), delay=5))
    assert delays == []


def test_an_operation_is_repeated_after_a_return_and_after_an_ignored_error(delays):
    operation = mock.AsyncMock(side_effect=[None, KeyError(), None])
    asyncio.run(retry.repeat(operation, ignore=(KeyError,), delay=5, until=lambda: operation.await_count == 3))
    assert delays == [5, 5, 5]


def test_a_condition_is_polled_until_it_holds(delays):
    assert asyncio.run(retry.wait_until(mock.Mock(side_effect=[False, False, True]), delay=Backoff(1, 9)))
    assert delays == [1, 2]


def test_a_condition_that_never_holds_times_out():
    assert not asyncio.run(retry.wait_until(lambda: False, delay=0.001, timeout=0.01))
