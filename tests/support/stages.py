"""A pipeline whose ranks are threads of the test's process, which start sooner than child processes."""

import contextlib
import threading

from quantmesh_infer.engine.factory import open_engine
from quantmesh_infer.engine.model_runner import ModelRunner
from quantmesh_infer.engine.ranks import rendezvous
from quantmesh_protos.errors import InternalError
from quantmesh_protos.options import ModelOptions, StoreOptions
from tests.support import loading
from tests.support.families import MODELS

# The usual tiny model shares its first layer's cache, so it could not be cut.
GEMMA4_E2B = MODELS["gemma4_e2b"] | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
GEMMA4_E2B |= {"num_kv_shared_layers": 2}
STAGED_MODELS = MODELS | {"gemma4_e2b": GEMMA4_E2B, "llama": {"num_hidden_layers": 4}}


@contextlib.contextmanager
def pipeline(model, stages, prefix_folder=None, **given):
    """Gives rank 0's engine."""
    given = {"pipeline_parallel_size": stages, "threads": 1} | given
    options = ModelOptions(model=model, **given)
    store_options = StoreOptions(prefix_cache_dir=prefix_folder) if prefix_folder else None
    size = options.tensor_parallel_size
    with contextlib.ExitStack() as held:
        entry = held.enter_context(loading.entry(model, **given))
        addresses = [rendezvous.open_rendezvous(None, held) if size > 1 else "" for _ in range(stages)]
        rings = [rendezvous.open_ring(None, held) for _ in range(stages)]
        for ring, following in zip(rings, [*rings[1:], rings[0]], strict=True):
            ring.connect(following.address)
        groups = [
            rendezvous.join_replica(
                addresses[rank // size],
                None if rank % size else rings[rank // size],
                rank,
                entry.manifest.spec,
                options,
            )
            for rank in range(options.world_size)
        ]

        def follow(group):
            with contextlib.suppress(InternalError), group.abort_on_failure():
                ModelRunner(entry, options, group, store_options=store_options).follow()

        for group in groups[1:]:
            held.callback(group.abort)
            threading.Thread(target=follow, args=[group], daemon=True).start()
        engine = open_engine(entry, options, groups[0], store_options=store_options)
        yield engine
        engine.finish_saving()
