"""Gathers a checkpoint's statistics, one layer at a time: a pass forward that keeps each layer's input, then one back.

The loss is that of tokens drawn from the model's own predictions, whose squared gradient is the curvature of the KL
divergence. Each finished stage is on disk, so a killed run loses at most one.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from quantmesh.calibration import texts
from quantmesh.calibration.collector import Collector
from quantmesh.calibration.scratch import Scratch
from quantmesh.calibration.tracing import TracingOps
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_infer.engine.backends import machine
from quantmesh_infer.model.decoder import Decoder
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.progress import Report
from quantmesh_loader.quant.statistics import part_file, write_part
from quantmesh_loader.quant.statistics_cache import SCRATCH
from quantmesh_loader.sources.source import Source
from quantmesh_protos.errors import InvalidArgumentError
from quantmesh_protos.v1.model_pb2 import TextSpec

_TOGETHER = 4  # sequences
_WRITING, _FORWARD = 0.25, 0.4  # the shares of the time that have passed when these end
_PARTS = 1000

Stage = Callable[[Tensor], Tensor]


def gather(
    source: Source, checkpoint: Checkpoint, words: TextSpec, file: Path | None, folder: Path, report: Report
) -> None:
    """Fills `folder`, from a text file or else from the model's own writing."""

    def advance(start: float, end: float, share: float) -> None:
        report("calibrate", round(_PARTS * (start + (end - start) * share)), _PARTS)

    torch.set_num_threads(machine.usable_cores())
    scratch, length = Scratch(folder / SCRATCH), min(texts.LENGTH, checkpoint.spec.max_positions)
    if "tokens" not in scratch:
        encoder, writing = PromptEncoder(words), functools.partial(advance, 0, _WRITING)
        if file:
            scratch["tokens"] = torch.tensor(texts.from_file(file, encoder, length))
        else:
            scratch["tokens"] = torch.tensor(texts.from_model(source, encoder, length, scratch.folder, report, writing))
    passes = Passes(checkpoint, scratch)
    try:
        passes.forward(functools.partial(advance, _WRITING, _FORWARD))
        passes.backward(folder, functools.partial(advance, _FORWARD, 1))
    except FloatingPointError:
        raise InvalidArgumentError(f"calibration: {source.name} computes values that are not finite") from None


class Passes:
    """A stage's value is the residual, beside the layers' own inputs if the model has any."""

    def __init__(self, checkpoint: Checkpoint, scratch: Scratch) -> None:
        # Where the processor multiplies bfloat16 itself, that is twice as fast, and exact enough for statistics.
        self._dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        self._scratch, self._tokens, self._width = scratch, scratch["tokens"], checkpoint.spec.hidden_size
        self._ops = TracingOps(checkpoint, scratch, self._dtype)
        self._decoder = Decoder(checkpoint.spec, self._ops.shard)
        self._layers = len(checkpoint.spec.layers) - self._decoder.has_prediction_head
        self._shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}

    @torch.no_grad()
    def forward(self, advance: Callable[[float], None]) -> None:
        for index in range(self._layers + 1):
            if f"input-{index}" not in self._scratch:
                stage = functools.partial(self._layer, index - 1) if index else self._embed
                inputs = self._scratch[f"input-{index - 1}"] if index else self._tokens[..., None]
                outputs = []
                for first in range(0, len(inputs), _TOGETHER):
                    self._ops.begin(self._tokens[first : first + _TOGETHER], first)
                    outputs.append(stage(inputs[first : first + _TOGETHER].flatten(0, 1).float()).to(self._dtype))
                    advance((index + first / len(inputs)) / (self._layers + 1))
                self._ops.forget()
                self._scratch[f"input-{index}"] = torch.cat(outputs).unflatten(0, self._tokens.shape)

    def backward(self, folder: Path, advance: Callable[[float], None]) -> None:
        """The head runs twice: first for the gradient, and last beside the embedding, which may be the same matrix."""
        scratch, layers = self._scratch, self._layers
        if not any(f"gradient-{index}" in scratch for index in range(layers + 1)):
            scratch[f"gradient-{layers}"] = self._back(self._head, layers, None, None, lambda _: advance(0))
        for index in reversed(range(layers)):
            if f"gradient-{index + 1}" in scratch:
                collector = Collector(self._shapes, self._tokens.numel(), self._dtype)

                def within(share: float, done: int = layers - 1 - index) -> None:
                    advance((done + share) / (layers + 1))

                stage = functools.partial(self._layer, index)
                gradient = self._back(stage, index, scratch[f"gradient-{index + 1}"], collector, within)
                write_part(folder, f"layer-{index}", collector.finish())
                scratch[f"gradient-{index}"] = gradient
                scratch.discard(f"gradient-{index + 1}")
        if not part_file(folder, "ends").exists():
            collector = Collector(self._shapes, self._tokens.numel(), self._dtype)
            self._back(self._embed, 0, scratch["gradient-0"], collector, lambda _: advance(layers / (layers + 1)))
            self._back(self._head, layers, None, collector, lambda share: advance((layers + share) / (layers + 1)))
            write_part(folder, "ends", collector.finish())
        advance(1)

    def _back(
        self,
        stage: Stage,
        index: int,
        after: Tensor | None,
        collector: Collector | None,
        advance: Callable[[float], None],
    ) -> Tensor:
        """Gives the gradient before a stage from the one after it. Without that, the stage gives logits."""
        inputs, before, step = self._scratch[f"input-{index}"], [], 1 if after is None else _TOGETHER
        for first in range(0, len(inputs), step):
            self._ops.begin(self._tokens[first : first + step], first)
            x = inputs[first : first + step].flatten(0, 1).float().requires_grad_()
            y = stage(x)
            felt = _drawn_gradient(y.detach(), first) if after is None else after[first : first + step].flatten(0, 1)
            outputs = [each.y for each in self._ops.products]
            own, *gradients = torch.autograd.grad(y, [x, *outputs], felt, allow_unused=True)
            before.append(torch.zeros_like(x) if own is None else own)
            if collector:
                collector.add(self._ops.products, gradients)
            advance(first / len(inputs))
        self._ops.forget()
        self._ops.products = []
        return torch.cat(before).reshape(*self._tokens.shape, -1)

    def _embed(self, _: Tensor) -> Tensor:
        x, inputs = self._decoder.first_stage(self._ops)
        return x if inputs is None else torch.cat([x, inputs], 1)

    def _layer(self, index: int, both: Tensor) -> Tensor:
        x, inputs = both[:, : self._width], both[:, self._width :]
        if not inputs.shape[1]:
            return self._decoder.layer_stage(self._ops, index, both, None)
        return torch.cat([self._decoder.layer_stage(self._ops, index, x, inputs), inputs], 1)

    def _head(self, both: Tensor) -> Tensor:
        return self._decoder.last_stage(self._ops, both[:, : self._width])


def _drawn_gradient(logits: Tensor, seed: int) -> Tensor:
    """Gives the gradient of the cross-entropy with a token that is drawn from each row."""
    chances = logits.softmax(1)
    noise = torch.rand(len(chances), 1, generator=torch.Generator().manual_seed(seed))
    drawn = torch.searchsorted(chances.cumsum(1), noise).clamp_(max=chances.shape[1] - 1)
    return chances.scatter_add_(1, drawn, -torch.ones_like(noise))
