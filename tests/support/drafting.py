"""Steps an engine by hand, for tests of what its drafters see and do."""

from quantmesh import SamplingParams
from quantmesh_infer.engine.request_group import RequestGroup
from quantmesh_protos.sampling import to_message
from quantmesh_protos.v1.worker_pb2 import Group, Submit

# With so few tokens to choose from, any source of guesses is right often, and wrong often.
FEW_TOKENS = {40: 30, 41: 29, 42: 28}


def start(engine, prompt, request_id=0, **params):
    sampling = to_message(SamplingParams(**{"seed": 1, "ignore_eos": True, "logprobs": 0} | params))
    group = RequestGroup(Group(prompts=[{"ids": prompt}], sampling=sampling), engine.vocab_size)
    engine.add(request_id, group, Submit())


def step_until(engine, length):
    """Gives the engine's only request, once that has at least so many tokens."""
    while not any(len(request.tokens) >= length for request in engine.scheduler.running):
        engine.step()
    [request] = engine.scheduler.running
    return request


def finish(engine):
    """Gives all further outputs, and checks that the engine then holds no page or state slot."""
    outputs = []
    while engine.busy:
        outputs += [result.output for result in engine.step()]
    assert engine.cache.pool.used == 0
    assert not engine.cache.states or engine.cache.states.pool.used == 0
    return outputs


def reply(engine, prompt, **params):
    start(engine, prompt, **params)
    return finish(engine)


def note_launches(engine, monkeypatch):
    """Gives a list that gets the number of tokens of each launch, with whether it was the head's."""
    launches = []
    launch = engine._runner.launch

    def noted(batch, use_prediction_head=False):
        launches.append((len(batch["tokens"]), use_prediction_head))
        launch(batch, use_prediction_head)

    monkeypatch.setattr(engine._runner, "launch", noted)
    return launches
