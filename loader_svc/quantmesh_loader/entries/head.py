"""Adds a prediction head, or Gemma 4's assistant, to the plan of a native entry.

The model is read, quantized and planned first, and the head's tensors come from a reading of their own. So a head
cannot change the model's weights or its type, even where those depend on all the tensors, as under a budget.
"""

from collections.abc import Sequence
from dataclasses import replace

from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.entries import native_entry
from quantmesh_loader.entries.shard import Contents, Plan
from quantmesh_loader.families import _gemma4_assistant
from quantmesh_loader.load_options import LoadOptions
from quantmesh_loader.progress import Report
from quantmesh_loader.readers import reading
from quantmesh_loader.sources.head import WantedHead, is_assistant
from quantmesh_loader.sources.source import Source
from quantmesh_protos.entry import ASSISTANT_PREFIX
from quantmesh_protos.errors import InvalidArgumentError, invalid
from quantmesh_protos.options import WeightOptions
from quantmesh_protos.speculation import OPTION
from quantmesh_protos.v1.model_pb2 import Manifest


def plan_with_head(
    checkpoint: Checkpoint, source: Source, head: WantedHead | None, options: LoadOptions, report: Report
) -> Plan:
    """Plans a model's entry, with the wanted head if there is one that can be used."""
    plan = native_entry.plan(checkpoint, options.target)
    plan.manifest.omits_prediction_head = checkpoint.stores_prediction_head
    if head is None or not (head.is_required or head.source or checkpoint.stores_prediction_head):
        return plan
    try:
        if checkpoint.spec.HasField("pooling"):
            raise InvalidArgumentError("this model generates no text")
        if head.source and is_assistant(head.source):
            return _add_assistant(plan, head.source, head.quantization, options, report)
        return _add_prediction_head(plan, _source_of_head(checkpoint, source, head), head, options, report)
    except InvalidArgumentError as error:
        if head.is_required:
            raise invalid(OPTION, f"{error}; choose another method") from None
        plan.manifest.notices.append(f"The prediction head is not used: {error}")
        return plan


def _source_of_head(checkpoint: Checkpoint, source: Source, head: WantedHead) -> Source:
    """A head in the model's own file is preferred to one that only lies beside it."""
    if head.source is None or (source.head_file and checkpoint.stores_prediction_head):
        return replace(source, head_file=None)
    if not source.is_gguf:
        raise InvalidArgumentError(f"the prediction head in {head.source.name} needs a model in GGUF")
    return replace(source, head_file=head.source.path)


def _add_prediction_head(plan: Plan, source: Source, head: WantedHead, options: LoadOptions, report: Report) -> Plan:
    if head.quantization:
        raise InvalidArgumentError("a prediction head is quantized with its model, and takes no quantization")
    head_options = replace(options, weights=_without_statistics(options.weights))
    checkpoint = reading.read_model(source, head_options, report, prediction_head=True)
    whole = native_entry.plan(checkpoint, options.target)
    layer = len(checkpoint.spec.layers) - 1
    prefix = f"layers.{layer}."
    added = [{name: tensor for name, tensor in rank.items() if name.startswith(prefix)} for rank in whole.ranks]
    extended = _extend(plan, added)
    extended.manifest.spec.layers.append(checkpoint.spec.layers[layer])
    extended.manifest.spec.head_reads_prompt = head.reads_prompt
    extended.manifest.layers.extend(summary for summary in whole.manifest.layers if summary.name == str(layer))
    return extended


def _add_assistant(plan: Plan, source: Source, quantization: str | None, options: LoadOptions, report: Report) -> Plan:
    weights = WeightOptions(quantization=quantization, dtype=options.weights.dtype)
    if weights.is_auto:
        raise InvalidArgumentError("an assistant cannot run by itself, so its quantization cannot be auto")
    family = _gemma4_assistant.FAMILY
    checkpoint = reading.read_model(source, replace(options, weights=weights), report, assistant=family)
    ranks = native_entry.plan(checkpoint, options.target).ranks
    extended = _extend(plan, [{ASSISTANT_PREFIX + name: tensor for name, tensor in rank.items()} for rank in ranks])
    _gemma4_assistant.attach(checkpoint.spec, extended.manifest.spec)
    return extended


def _extend(plan: Plan, added: Sequence[Contents]) -> Plan:
    """Gives a copy of a plan, in which each rank has further tensors."""
    manifest = Manifest()
    manifest.CopyFrom(plan.manifest)
    manifest.omits_prediction_head = False
    ranks = [{**rank, **more} for rank, more in zip(plan.ranks, added, strict=True)]
    return replace(plan, manifest=manifest, ranks=ranks)


def _without_statistics(weights: WeightOptions) -> WeightOptions:
    """Calibration never runs a head. So a head is rounded without statistics, and to int8 in place of `auto`."""
    kwargs = {key: value for key, value in (weights.quant_kwargs or {}).items() if key != "calibration"}
    if not weights.is_auto:
        return weights.model_copy(update={"quant_kwargs": kwargs or None})
    return WeightOptions(quantization="int8", quant_kwargs={"requantize": True}, dtype=weights.dtype)
