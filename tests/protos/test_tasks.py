import asyncio

from quantmesh_protos.runtime import tasks


def test_a_task_that_fails_is_logged_and_runs_again(caplog):
    divisors = [0, 1]

    async def divide():
        assert 1 / divisors.pop(0)

    async def run():
        await tasks.supervise("divides", divide)

    asyncio.run(run())
    assert divisors == []
    assert "The task that divides failed" in caplog.text
    assert "ZeroDivisionError" in caplog.text
