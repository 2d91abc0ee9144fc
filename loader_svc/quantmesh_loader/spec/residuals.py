"""Lists the tensors with which the parts of a model read and update its residual, where that is not a plain sum."""

from collections.abc import Iterator

from quantmesh_loader.spec.splits import ByRows, Copied, Units
from quantmesh_loader.spec.tensor_spec import Rounding, TensorSpec, copied_matrix, norm_spec, plain_spec
from quantmesh_protos.v1.model_pb2 import ModelSpec


def residual_specs(model: ModelSpec, layer: int | None) -> Iterator[TensorSpec]:
    """Lists those of a layer, or without one those of the final part."""
    parts = ("final",) if layer is None else ("mixer", "mlp")
    if model.HasField("gated_streams"):
        for part in parts:
            yield from _gated_streams(model, part)
    if model.HasField("mixed_streams"):
        for part in parts:
            yield from _mixed_streams(model, part)
    if model.HasField("block_residual"):
        yield from [plain_spec("final_source", model.hidden_size)] if layer is None else _block_residual(model, layer)


def ngram_specs(model: ModelSpec, ngrams: ModelSpec.Ngrams) -> Iterator[TensorSpec]:
    width = model.gated_streams.count * model.hidden_size
    embedded = len(ngrams.table_sizes) * ngrams.head_size
    for part, rows in enumerate(ngrams.part_rows):
        yield TensorSpec("ngram_table", "embedding", (rows, ngrams.head_size), ByRows(Units(rows)), part=part)
    yield copied_matrix("ngram_key", width, embedded)
    yield copied_matrix("ngram_value", model.hidden_size, embedded)
    yield from (norm_spec(f"ngram_{role}_norm", width) for role in ("key", "query", "filter"))
    yield TensorSpec("ngram_filter", "filter", (width, ngrams.taps), Copied(), Rounding.NEVER)


def _gated_streams(model: ModelSpec, part: str) -> Iterator[TensorSpec]:
    streams = model.gated_streams
    width = streams.count * model.hidden_size
    yield norm_spec(f"{part}_streams_norm", width)
    yield copied_matrix(f"{part}_streams_down", streams.rank, width)
    yield copied_matrix(f"{part}_streams_up", width, streams.rank)
    if part != "final":
        yield copied_matrix(f"{part}_streams_inject", streams.count, width, Rounding.ONLY_BY_RULE)


def _mixed_streams(model: ModelSpec, part: str) -> Iterator[TensorSpec]:
    count = model.mixed_streams.count
    rows = count if part == "final" else count * (2 + count)
    yield copied_matrix(f"{part}_streams", rows, count * model.hidden_size, Rounding.ONLY_BY_RULE)
    yield plain_spec(f"{part}_streams_scale", 1 if part == "final" else 3)
    yield plain_spec(f"{part}_streams_bias", rows)


def _block_residual(model: ModelSpec, layer: int) -> Iterator[TensorSpec]:
    hidden = model.hidden_size
    spec = model.block_residual
    # The first mixer has only the embedding to read.
    if layer:
        has_own_inputs = model.layers[layer].HasField("key_value_input_norm")
        for part in ("mixer", "key", "value") if has_own_inputs else ("mixer",):
            yield plain_spec(f"{part}_source", hidden)
    yield plain_spec("mlp_source", hidden)
    if spec.loop_start <= layer < spec.loop_end:
        for part in ("mixer", "key", "value", "mlp"):
            yield plain_spec(f"{part}_message_source", hidden)
            yield copied_matrix(f"{part}_message_down", spec.gate_rank, 2 * hidden, Rounding.ONLY_BY_RULE)
            for role in ("forget", "gain"):
                yield copied_matrix(f"{part}_message_{role}", hidden, spec.gate_rank, Rounding.ONLY_BY_RULE)
