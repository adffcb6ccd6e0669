"""Noting what a model does while its loss is traced.

A config lists templates that are never built, and hides layers that a model builds in code. So
this watches the calls themselves, with Flax's method interceptor. It adds nothing to the program.
"""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from flax import traverse_util
from praxis import base_layer, layers
from praxis.layers import bregman, models
from praxis.layers.injection import fp8_nvidia_gpu
from praxis.layers.quantization import quantizer

_KEY_STREAMS = (base_layer.RANDOM, base_layer.NON_PAX_RNG_KEY)


class Mixing(enum.Enum):
    """The ways in which a layer makes one example's result depend on the others in its batch."""

    BATCH_NORM = enum.auto()
    EXPERTS = enum.auto()
    ACTIVATION_SCALE = enum.auto()
    FP8 = enum.auto()
    ONLINE_FIT = enum.auto()


class Routing(NamedTuple):
    """How a mixture of experts cuts its tokens into groups. Each group is routed by itself."""

    shape: tuple[int, ...]
    """That of the tokens, which is normally rows by length."""
    num_groups: int
    min_group_size: int | None

    def group_tokens(self, times: int = 1) -> int:
        """How many tokens a group has, in a batch of `times` as many rows."""
        tokens = math.prod(self.shape) * times
        return tokens // min(self.num_groups, math.ceil(tokens / (self.min_group_size or 1)))

    def rows_in_group(self, rows: int) -> int | None:
        """The fewest rows that make whole groups, if the layer sees a sub-batch's own `rows`."""
        if len(self.shape) != 2 or self.shape[0] != rows:
            return None
        return self.group_tokens() // math.gcd(self.group_tokens(), self.shape[1])


@dataclasses.dataclass
class Survey:
    """What one forward pass did. Layers are named by their paths, such as `lm/softmax`."""

    classes: dict[str, type] = dataclasses.field(default_factory=dict)
    """The class of each layer that was called."""
    random: list[str] = dataclasses.field(default_factory=list)
    """The layers that drew a random key."""
    mixing: dict[Mixing, list[str]] = dataclasses.field(default_factory=dict)
    """The layers that mixed examples."""
    routing: dict[str, Routing] = dataclasses.field(default_factory=dict)
    """The groups of the layers that mixed examples by routing them to experts."""
    aux_losses: list[str] = dataclasses.field(default_factory=list)
    """The terms that layers added with `add_aux_loss`."""
    has_entropy_loss: bool = False
    praxis_model: type | None = None
    """The Praxis model whose `compute_loss` ran, if one did."""
    praxis_scalars: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The scalars of that `compute_loss` that no subclass or wrapper has replaced, by name."""
    positions: int | None = None
    """What GShard's softmax divided by, where that was rows times length."""

    def intercept(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Runs one method of a layer, and takes notes."""
        layer, method = context.module, context.method_name
        if layer.scope is None or method == "setup":
            return call(*args, **kwargs)
        counters, path = layer.scope.rng_counters, "/".join(layer.scope.path)
        drawn = [counters.get(stream) for stream in _KEY_STREAMS]
        result = call(*args, **kwargs)

        self.classes[path] = type(layer)
        if drawn != [counters.get(stream) for stream in _KEY_STREAMS]:
            self.random.append(path)
        if method == "compute_loss" and context.orig_method.func.__module__ == models.__name__:
            bases = type(layer).__mro__
            self.praxis_model = next(cls for cls in bases if cls.__module__ == models.__name__)
            self.praxis_scalars = dict(result[0])
        elif not path and method in ("compute_loss", "__call__") and self.praxis_scalars:
            returned = result[0] if isinstance(result, tuple) else {}
            self.praxis_scalars = {
                name: pair
                for name, pair in self.praxis_scalars.items()
                if list(map(id, jax.tree.leaves(returned.get(name)))) == list(map(id, pair))
            }
        if method == "__call__":
            self._note_call(path, layer, dict(enumerate(args)) | kwargs)
        return result

    def _note_call(self, path: str, layer: Any, arguments: dict[Any, Any]) -> None:
        if not path:  # This is the model, whose variables include those of all its layers.
            terms = layer.variables.get(base_layer.AUX_LOSS, {})
            self.aux_losses = list(traverse_util.flatten_dict(terms, sep="/"))
        if mixing := _mixing(layer, arguments):
            self.mixing.setdefault(mixing, []).append(path)
        if mixing is Mixing.EXPERTS:
            shape = arguments[0 if 0 in arguments else "inputs"].shape[:-1]
            self.routing[path] = Routing(shape, layer.num_groups, layer.min_group_size)
        if isinstance(layer, layers.TransformerLm) and layer.entropy_loss_weight:
            self.has_entropy_loss = True
        is_gshard = isinstance(layer, layers.GShardSharedEmbeddingSoftmax)
        if is_gshard and layer.use_tgt_labels_size_as_loss_denominator:
            self.positions = arguments[1 if 1 in arguments else "class_weights"].size


def _mixing(layer: Any, arguments: dict[Any, Any]) -> Mixing | None:
    if isinstance(layer, layers.BatchNorm):
        frozen = layer.force_eval_mode or layer.use_moving_avg_in_training
        return None if frozen else Mixing.BATCH_NORM
    if isinstance(layer, nn.BatchNorm):
        frozen = layer.use_running_average or arguments.get(1, arguments.get("use_running_average"))
        return None if frozen else Mixing.BATCH_NORM
    if isinstance(layer, layers.TransformerFeedForwardMoe):
        return None if layer.gating_func == "dense_top2" else Mixing.EXPERTS
    if isinstance(layer, quantizer.QuantizationLayer):
        activations = layer.quantization and layer.quantization.act_params
        return Mixing.ACTIVATION_SCALE if activations and not activations.per_channel else None
    if isinstance(layer, fp8_nvidia_gpu.Fp8EinsumOp | nn.Fp8DotGeneralOp):
        return Mixing.FP8
    return Mixing.ONLINE_FIT if isinstance(layer, bregman.BregmanPCA) else None


@contextlib.contextmanager
def watching() -> Iterator[Survey]:
    """Yields a survey, which the calls of a model inside the `with` block fill."""
    survey = Survey()
    with nn.intercept_methods(survey.intercept):
        yield survey
    survey.praxis_scalars = dict.fromkeys(survey.praxis_scalars)  # No tracer may outlive its trace.
