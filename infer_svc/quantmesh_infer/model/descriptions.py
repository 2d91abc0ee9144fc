"""Chooses what a rank runs for a model."""

from typing import TYPE_CHECKING

from quantmesh_infer.model.decoder import Decoder
from quantmesh_infer.model.encoder import Encoder
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Description

if TYPE_CHECKING:
    from quantmesh_kernels.communicator import Communicator


def describe_model(shard: Shard, comm: "Communicator | None") -> list[Description]:
    """Gives the model's description, and then its prediction head's or its assistant's, if its stage has one."""
    spec = shard.manifest.spec
    if spec.HasField("encoder"):
        return [Encoder(spec, shard)]
    decoder = Decoder(spec, shard, comm)
    if shard.layers.stop < len(spec.layers):
        return [decoder]
    if spec.HasField("assistant"):
        return [decoder, decoder.assist]
    return [decoder, decoder.predict] if decoder.has_prediction_head else [decoder]
