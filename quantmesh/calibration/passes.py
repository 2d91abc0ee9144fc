"""The forward and the backward pass of calibration, each of which holds one stage of the model in memory at a time.

The stages are the embedding, each layer and the head. The loss is the cross-entropy with tokens drawn from the model's
own predictions, because its squared gradient estimates the curvature of the KL divergence. The result of each stage
is kept on disk, so a killed run loses at most one stage. The scratch folder holds:

    tokens        the sequences
    input-N       the input of layer N, or of the head if N is the number of layers
    gradient-N    the loss's gradient at that input, until the stage before it has used it
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from quantmesh.calibration.collector import Collector
from quantmesh.calibration.scratch import Scratch
from quantmesh.calibration.tracing import TracingOps
from quantmesh_infer.model.decoder import Decoder
from quantmesh_loader.checkpoint import Checkpoint
from quantmesh_loader.quant.statistics import part_file, write_part

_SEQUENCES_PER_BATCH = 4

# A stage's input and output are [token, width]. They hold the residual, followed by the per-layer embeddings if the
# model has any.
Stage = Callable[[Tensor], Tensor]
# It is called with the fraction of the work that is done.
Progress = Callable[[float], None]


class Passes:
    def __init__(self, checkpoint: Checkpoint, scratch: Scratch) -> None:
        # Where the processor multiplies bfloat16 itself, that is twice as fast, and exact enough for statistics.
        self._dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        self._scratch = scratch
        self._tokens = scratch["tokens"]
        self._hidden_size = checkpoint.spec.hidden_size
        self._ops = TracingOps(checkpoint, scratch, self._dtype)
        self._decoder = Decoder(checkpoint.spec, self._ops.shard)
        self._layer_count = len(checkpoint.spec.layers)
        self._shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
        self._rotations = checkpoint.rotations

    @torch.no_grad()
    def forward(self, advance: Progress) -> None:
        """Saves the input of each layer and of the head."""
        for index in range(self._layer_count + 1):
            if f"input-{index}" in self._scratch:
                continue
            stage: Stage
            if index == 0:
                stage = self._embed
                inputs = self._tokens[..., None]
            else:
                stage = functools.partial(self._layer, index - 1)
                inputs = self._scratch[f"input-{index - 1}"]
            advance_stage = self._stage_progress(advance, index)
            outputs = []
            for first in range(0, len(inputs), _SEQUENCES_PER_BATCH):
                batch = slice(first, first + _SEQUENCES_PER_BATCH)
                self._ops.begin_batch(self._tokens[batch], first)
                outputs.append(stage(inputs[batch].flatten(0, 1).float()).to(self._dtype))
                advance_stage(first / len(inputs))
            self._ops.release_weights()
            self._scratch[f"input-{index}"] = torch.cat(outputs).unflatten(0, self._tokens.shape)

    def backward(self, folder: Path, advance: Progress) -> None:
        """Writes each stage's statistics into `folder`.

        The head runs twice. The first run only gives the gradient. Its statistics are collected last, together with
        the embedding's, because the two may be the same matrix.
        """
        scratch = self._scratch
        layer_count = self._layer_count
        if not any(f"gradient-{index}" in scratch for index in range(layer_count + 1)):
            gradient = self._backpropagate(self.head, layer_count, None, None, lambda _: advance(0))
            scratch[f"gradient-{layer_count}"] = gradient

        for stages_done, index in enumerate(reversed(range(layer_count))):
            if f"gradient-{index + 1}" not in scratch:
                continue
            collector = self._new_collector()
            gradient = self._backpropagate(
                functools.partial(self._layer, index),
                index,
                scratch[f"gradient-{index + 1}"],
                collector,
                self._stage_progress(advance, stages_done),
            )
            write_part(folder, f"layer-{index}", collector.finish())
            scratch[f"gradient-{index}"] = gradient
            scratch.discard(f"gradient-{index + 1}")

        if not part_file(folder, "ends").exists():
            collector = self._new_collector()
            advance_stage = self._stage_progress(advance, layer_count)
            self._backpropagate(self._embed, 0, scratch["gradient-0"], collector, lambda _: advance_stage(0))
            self._backpropagate(self.head, layer_count, None, collector, advance_stage)
            write_part(folder, "ends", collector.finish())
        advance(1)

    def head(self, hidden: Tensor) -> Tensor:
        """Gives the logits for the last layer's output."""
        return self._decoder.last_stage(self._ops, hidden[:, : self._hidden_size])

    def _embed(self, _: Tensor) -> Tensor:
        residual, per_layer_inputs = self._decoder.first_stage(self._ops)
        return residual if per_layer_inputs is None else torch.cat([residual, per_layer_inputs], 1)

    def _layer(self, index: int, hidden: Tensor) -> Tensor:
        if hidden.shape[1] == self._hidden_size:
            return self._decoder.layer_stage(self._ops, index, hidden, None)
        residual = hidden[:, : self._hidden_size]
        per_layer_inputs = hidden[:, self._hidden_size :]
        residual = self._decoder.layer_stage(self._ops, index, residual, per_layer_inputs)
        return torch.cat([residual, per_layer_inputs], 1)

    def _new_collector(self) -> Collector:
        return Collector(self._shapes, self._rotations, self._tokens.numel(), self._dtype)

    def _stage_progress(self, advance: Progress, stages_done: int) -> Progress:
        return lambda fraction: advance((stages_done + fraction) / (self._layer_count + 1))

    def _backpropagate(
        self, stage: Stage, index: int, output_gradients: Tensor | None, collector: Collector | None, advance: Progress
    ) -> Tensor:
        """Runs a stage on `input-{index}`, and gives the gradient at that input.

        Without `output_gradients`, the stage must give logits, from which the loss is computed.
        """
        inputs = self._scratch[f"input-{index}"]
        # Logits are large, so the head takes one sequence at a time.
        batch_size = 1 if output_gradients is None else _SEQUENCES_PER_BATCH
        input_gradients = []
        for first in range(0, len(inputs), batch_size):
            batch = slice(first, first + batch_size)
            self._ops.begin_batch(self._tokens[batch], first)
            x = inputs[batch].flatten(0, 1).float().requires_grad_()
            y = stage(x)
            if output_gradients is None:
                y_gradient = _sampled_loss_gradient(y.detach(), seed=first)
            else:
                y_gradient = output_gradients[batch].flatten(0, 1)
            outputs = [product.y for product in self._ops.products]
            x_gradient, *product_gradients = torch.autograd.grad(y, [x, *outputs], y_gradient, allow_unused=True)
            input_gradients.append(torch.zeros_like(x) if x_gradient is None else x_gradient)
            if collector:
                collector.add(self._ops.products, product_gradients)
            advance(first / len(inputs))
        self._ops.release_weights()
        self._ops.products = []
        return torch.cat(input_gradients).reshape(*self._tokens.shape, -1)


def _sampled_loss_gradient(logits: Tensor, seed: int) -> Tensor:
    """Draws a token from each row of logits, and gives the gradient of the cross-entropy with those tokens."""
    probabilities = logits.softmax(1)
    noise = torch.rand(len(probabilities), 1, generator=torch.Generator().manual_seed(seed))
    drawn = torch.searchsorted(probabilities.cumsum(1), noise).clamp_(max=probabilities.shape[1] - 1)
    return probabilities.scatter_add_(1, drawn, -torch.ones_like(noise))
