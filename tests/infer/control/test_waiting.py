import asyncio

from quantmesh_infer.control.waiting import within


def test_a_cancellation_that_comes_with_the_workers_answer_is_not_lost():
    async def race():
        answer = asyncio.Future()
        waiting = asyncio.create_task(within(60, answer))
        await asyncio.sleep(0)
        answer.set_result(None)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(race())
