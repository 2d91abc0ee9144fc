"""BERT's kind of encoder, over the decoder's ops. Its attention sees both ways, so a step holds whole sequences."""

from dataclasses import dataclass

from quantmesh_infer.model.blocks.feed_forward import feed_forward
from quantmesh_infer.model.blocks.scope import Scope
from quantmesh_infer.model.shard import Shard
from quantmesh_kernels.ops import Attention, KvCache, Ops, V
from quantmesh_protos.v1.model_pb2 import ModelSpec

# This input of the batch has the sum of each token's position embedding and token type embedding.
POSITION_EMBEDDINGS = "places"


@dataclass(frozen=True)
class Encoder:
    """A `Description`. Its output "hidden" has the selected tokens' states, or a cross-encoder's scores."""

    spec: ModelSpec
    shard: Shard

    def __call__(self, ops: Ops[V]) -> dict[str, V]:
        spec = self.spec
        scope = Scope(ops, self.shard, None)
        x = ops.add(ops.embed(self.shard.matrices["embedding"]), ops.input(POSITION_EMBEDDINGS, spec.hidden_size))
        x = scope.norm(x, "embedding_norm", spec.embedding_norm)
        # Nothing is kept for a later step, so all layers take turns in one cache.
        cache = ops.kv_cache(KvCache(0, spec.layers[0].attention.kv_heads, spec.layers[0].attention.head_size))
        for index, layer in enumerate(spec.layers):
            layer_scope = scope.in_layer(index)
            queries, keys, values = layer_scope.linear(x, "query", "key", "value")
            heads = ops.attention(queries, keys, values, cache, Attention(layer.attention.scale, two_way=True))
            if index == len(spec.layers) - 1:
                x = ops.select(x)
                heads = ops.select(heads)
            [update] = layer_scope.linear(heads, "output")
            x = layer_scope.norm(ops.add(x, update), "post_mixer_norm", layer.post_mixer_norm)
            update = feed_forward(layer_scope, x, x, layer)
            x = layer_scope.norm(ops.add(x, update), "post_mlp_norm", layer.post_mlp_norm)
        if spec.pooling.scores:
            [pooled] = scope.linear(x, "pooler")
            # A soft cap of one is tanh.
            [x] = scope.linear(ops.scale(pooled, 1, cap=1), "scorer")
        return {"hidden": x}
