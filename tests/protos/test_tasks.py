import asyncio

from quantmesh_protos.runtime import tasks


def test_a_cancellation_that_comes_with_the_workers_answer_is_not_lost():
    async def race():
        answer = asyncio.Future()
        waiting = asyncio.create_task(tasks.within(60, answer))
        await asyncio.sleep(0)
        answer.set_result(None)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(race())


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
