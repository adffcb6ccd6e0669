"""The two things that a traced loss cannot say of Praxis's layers.

A mixture of experts has a number of groups, and a pipeline a number of microbatches. A config gives
both for the batch that the input gives. In a batch of more rows they must grow in step, so that
each group and each microbatch stays what it was. Flax's method interceptor sees to that.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import flax.linen as nn
import jax
from praxis import base_layer, layers

from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._window import whole_loss

_Method = Callable[..., Tree]
_SOWN = (base_layer.SUMMARIES, base_layer.AUX_LOSS)


@dataclasses.dataclass
class Sized:
    """Fits a model to the rows of one trace, as an interceptor for `nn.intercept_methods`."""

    times: Fraction
    """How many of the input's batches the rows make."""
    sub_batches: int
    run: Fraction
    """The share of the rows that are adjacent and in one sub-batch."""
    fp8: tuple[str, ...] = ()
    """The names of the FP8 scales. Each starts with its collection."""
    _is_fitted: bool = False
    """Whether the caller is a layer that has been fitted, or a subclass's method of one."""

    def __call__(
        self, call: _Method, args: Tree, kwargs: Tree, context: nn.module.InterceptorContext
    ) -> Tree:
        layer = context.module
        is_pipeline = isinstance(layer, layers.LayerwiseShardablePipelined)
        is_special = is_pipeline or isinstance(layer, layers.TransformerFeedForwardMoe)
        if context.method_name != "__call__" or self._is_fitted or not is_special:
            return call(*args, **kwargs)
        with _changed(self, _is_fitted=True), whole_loss.fitted():
            if is_pipeline:
                return self._pipeline(layer, call, args, kwargs)
            with _changed(layer, **self._groups(layer, args[0] if args else kwargs["inputs"])):
                return call(*args, **kwargs)

    def _groups(
        self, layer: layers.TransformerFeedForwardMoe, inputs: jax.Array
    ) -> dict[str, int | None]:
        """The fields with which the layer routes groups of the size that its config means."""
        if layer.gating_func == "dense_top2" or not layer.num_groups:
            return {}
        tokens = math.prod(inputs.shape[:-1]) / self.times
        groups = min(layer.num_groups, math.ceil(tokens / (layer.min_group_size or 1)))
        if (groups * self.times) % self.sub_batches:
            raise ValueError(
                f"{'/'.join(layer.scope.path)} routes the batch in {groups} groups, which do not "
                f"divide among {self.sub_batches / self.times} sub-batches: make num_groups a "
                "multiple of that, or use mode='whole_windows', in which each batch has that many. "
                "To route each sub-batch in that many groups, give exact=False."
            )
        return {"num_groups": int(groups * self.times), "min_group_size": None}

    def _pipeline(
        self, layer: layers.LayerwiseShardablePipelined, call: _Method, args: Tree, kwargs: Tree
    ) -> Tree:
        """Runs each sub-batch's microbatches in a lane of a `vmap`, which the plan can cut."""
        rows = len(jax.tree.leaves((args, kwargs))[0])
        if layer.microbatch_size:
            count = Fraction(rows, layer.microbatch_size)
        elif layer.num_microbatches:
            count = layer.num_microbatches * self.times
        else:  # The caller has made the microbatches.
            return call(*args, **kwargs)
        lanes, run = self.sub_batches, max(int(rows * self.run), 1)
        # State passes from each microbatch to the next, so those of a pipeline with any stay whole.
        # Lanes would also add up their next FP8 scales.
        has_state = layer.variables.get(base_layer.NON_TRAINABLE)
        path = "".join(f"{name}/" for name in layer.scope.path)
        has_fp8 = any(name.partition("/")[2].startswith(path) for name in self.fp8)
        is_whole = layer.collect_intermediate_outputs or has_state or has_fp8
        if is_whole or count % (lanes * (layer.num_stages if layer.stream_io else 1)):
            with _changed(layer, num_microbatches=max(int(count), 1), microbatch_size=None):
                return call(*args, **kwargs)

        def one_lane(pipeline: nn.Module, given: Tree) -> Tree:
            with _changed(pipeline, num_microbatches=int(count / lanes), microbatch_size=None):
                return pipeline(*given[0], **given[1])

        def to_lanes(x: jax.Array) -> jax.Array:
            turns = x.reshape(-1, lanes, run, *x.shape[1:])
            return turns.swapaxes(0, 1).reshape(lanes, -1, *x.shape[1:])

        def to_rows(x: jax.Array) -> jax.Array:
            turns = x.reshape(lanes, -1, run, *x.shape[2:])
            return turns.swapaxes(0, 1).reshape(-1, *x.shape[2:])

        mapped = nn.vmap(
            one_lane,
            variable_axes={base_layer.PARAMS: None} | dict.fromkeys(_SOWN, 0),
            split_rngs={base_layer.RANDOM: True, base_layer.PARAMS: False},
        )
        # The pipeline averages what its stages sow over its microbatches, and so over the lanes.
        average = functools.partial(jax.tree.map, lambda lanes: lanes.mean(0))
        averaged = nn.map_variables(mapped, _SOWN, mutable=True, trans_out_fn=average)
        return jax.tree.map(to_rows, averaged(layer, jax.tree.map(to_lanes, (args, kwargs))))


@contextlib.contextmanager
def _changed(target: object, **fields: object) -> Iterator[None]:
    """Sets fields for a while. A bound layer is frozen, but belongs to one call of its model."""
    before = {name: getattr(target, name) for name in fields}
    vars(target).update(fields)
    try:
        yield
    finally:
        vars(target).update(before)
