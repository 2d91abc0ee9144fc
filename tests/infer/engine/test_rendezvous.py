"""Who can join the ranks of a replica. The ranks are threads, on real sockets."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch

from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_infer.engine.ranks.rank_store import RankStore
from quantmesh_protos.options import ModelOptions
from quantmesh_protos.runtime.channels import open_channel
from quantmesh_protos.v1.model_pb2 import ModelSpec

HOST = "127.0.0.1"
SPEC = ModelSpec(hidden_size=8, vocab_size=8)


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield stack


def on_ranks(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def join(address, rank, ranks):
    return rendezvous.join(address, rank, SPEC, ModelOptions(model="m", tensor_parallel_size=ranks), HOST)


def test_a_stranger_who_knows_the_port_cannot_join_and_the_ranks_still_meet(held):
    address = rendezvous.open_rendezvous(HOST, held)
    place = address.partition("@")[2]
    with pytest.raises((grpc.RpcError, RuntimeError), match="UNAVAILABLE"):
        join(f"guessed@{place}", 1, 2)
    with open_channel(place) as channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        channel.unary_unary("/quantmesh.RankStore/Read")(b'"0"')
    gathered = on_ranks(2, lambda rank: join(address, rank, 2).all_gather(np.array(rank + 5, np.int32)).tolist())
    assert gathered == [[5, 6], [5, 6]]


def test_a_peer_without_the_token_is_found_out_before_any_value_passes(held, monkeypatch):
    """Rank 2 stands for a stranger who has taken a rank's place at Gloo's own ports."""
    address = rendezvous.open_rendezvous(HOST, held)
    check_peers = rendezvous.check_peers
    monkeypatch.setattr(rendezvous, "check_peers", lambda g, token: check_peers(g, "x" if g.rank() == 2 else token))

    def refused(rank):
        with pytest.raises(PermissionError, match="no rank of this replica") as caught:
            join(address, rank, 3)
        return caught  # Its traceback keeps the group open until all have their answer.

    assert len(on_ranks(3, refused)) == 3


@pytest.mark.parametrize("host", [None, HOST])
def test_the_group_for_devices_adds_up_on_one_machine_and_across_several(held, host):
    address = rendezvous.open_rendezvous(host, held)
    groups = on_ranks(2, lambda rank: rendezvous.join_devices(join(address, rank, 2), nccl=False))
    gc.collect()
    values = [torch.tensor([3.0]), torch.tensor([4.0])]
    on_ranks(2, lambda rank: groups[rank].allreduce([values[rank]]).wait())
    assert [value.item() for value in values] == [7, 7]


def test_the_store_answers_torch_as_its_own_does(held):
    token, _, place = rendezvous.open_rendezvous(HOST, held).partition("@")
    answers = []
    for inner in (RankStore(place, token), torch.distributed.HashStore()):
        store = torch.distributed.PrefixStore("group", inner)  # Its calls come from C++, as NCCL's do.
        missing = store.check(["id"])
        store.set("id", b"\0\xff")
        store.wait(["id"])
        answers.append([missing, store.get("id"), store.add("n", 2), store.add("n", 9), store.get("n")])
    assert answers[0] == answers[1]
