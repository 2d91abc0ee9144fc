"""BERT's kind of encoder, over the decoder's ops. A step holds whole sequences."""

from dataclasses import dataclass

from quantmesh_infer.model.blocks.feed_forward import feed_forward
from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Attention, KvCache, Ops, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

PLACES = "places"  # the batch's input: each token's row of the positions, plus its row of the token types


@dataclass(frozen=True)
class Encoder:
    """A `Description`. Its output "hidden" has the selected tokens' states, or a cross-encoder's scores."""

    spec: ModelSpec
    shard: Shard

    def __call__(self, ops: Ops[V]) -> dict[str, V]:
        spec, scope = self.spec, Scope(ops, self.shard, None)
        x = ops.add(ops.embed(self.shard.matrices["embedding"]), ops.input(PLACES, spec.hidden_size))
        x = scope.norm(x, "embedding_norm", spec.embedding_norm)
        # Nothing is kept for a later step, so all layers take turns in one cache.
        cache = ops.kv_cache(KvCache(0, spec.layers[0].attention.kv_heads, spec.layers[0].attention.head_size))
        for index, layer in enumerate(spec.layers):
            own = scope.in_layer(index)
            queries, keys, values = own.linear(x, "query", "key", "value")
            heads = ops.attention(queries, keys, values, cache, Attention(layer.attention.scale, two_way=True))
            if index == len(spec.layers) - 1:
                x, heads = ops.select(x), ops.select(heads)
            x = own.norm(ops.add(x, own.linear(heads, "output")[0]), "post_mixer_norm", layer.post_mixer_norm)
            x = own.norm(ops.add(x, feed_forward(own, x, x, layer)), "post_mlp_norm", layer.post_mlp_norm)
        if spec.pooling.scores:
            [x] = scope.linear(ops.scale(scope.linear(x, "pooler")[0], 1, cap=1), "scorer")  # a cap of one is tanh
        return {"hidden": x}
