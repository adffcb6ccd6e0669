"""One call of `grad_fn`: reading its loss, and taking the gradient of its batch by itself."""

import functools
import re
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from paxml import sgf

from paxclip.learners._modes.weighing import Weighing
from paxclip.learners._stock import train_step
from paxclip.learners._stock.forward_state import ForwardState
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.layers import Sized
from paxclip.learners._stock.train_step import GradCall, GradResult, outputs_of
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.overwritten import Overwritten
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._pax import roles
from paxclip.optimizers._split.sizes import means
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Loop
from paxclip.optimizers._window.verdicts import Rules
from paxclip.optimizers._window.whole_loss import Outputs, WholeLoss


class Job(NamedTuple):
    """The call, with all that the Learner knows of it."""

    gradient: sgf.BaseStochasticGradient
    call: GradCall
    weighing: Weighing
    hparams: Tree
    """Pax's description of the variables, where the train step shows it."""

    def as_in_pax(self) -> tuple[GradResult, Forward]:
        """The gradient without accumulation. The batch's weight only informs the guards."""
        call = self._in_tiles() if self.weighing.tiling.count else self.call
        (value, aux), grads = call.run(self.gradient)
        # Weighing by the data would void DP-SGD's bound on what one example can change.
        is_private = isinstance(self.gradient, train_step.DP_GRADIENTS)
        weight = None if is_private else self.weighing.declared(aux)
        if weight is not None:  # As in Pax, it decides nothing.
            weight = jnp.where((weight > 0) & jnp.isfinite(weight), weight, 1)
        return ((value, aux), grads), Forward(outputs_of(aux), ForwardState.of(self.call), weight)

    def across_steps(self, length: int) -> tuple[GradResult, Forward]:
        """The gradient of one sub-batch of a window that takes `length` of Pax's steps."""
        state, mean = ForwardState.classified(self.call, self.hparams), self.mean(length)
        if self.weighing.exact:
            if state.roles and self.hparams is None:
                raise ValueError(
                    "This train step hides the variables' flags, so counters in the model would "
                    "move on every batch: use paxml.trainer_lib.train_step_single_learner, or give "
                    "exact=False."
                )
            require_exact(mean.flaw or state.flaw_across_steps(self.call, length))
        ((value, aux), grads), weight = self.weighed(mean)
        return ((value, aux), grads), Forward(outputs_of(aux), state, weight)

    def weighed(self, mean: means.Mean) -> tuple[GradResult, jax.Array]:
        """The batch's own gradient, and its weight over all replicas."""
        (value, aux), grads = self._in_tiles().run(self.gradient)
        weight = self.weighing.weight(mean, aux)
        aux, grads = train_step.without_empty_replica(value, aux, grads)
        return ((value, aux), grads), weight

    def _in_tiles(self) -> GradCall:
        def loss_fn(*args: Tree) -> tuple[jax.Array, sgf.GradAuxInfo]:
            return self.weighing.tiling(functools.partial(self.call.loss_fn, *args))

        return self.call._replace(loss_fn=loss_fn)

    def mean(self, length: int) -> means.Mean:
        """Reads what the batch's loss, in a window of `length`, is a mean over."""
        if not train_step.rows_of(self.call.inputs):
            return means.Mean(None, None)
        loop = Loop(accumulator=Accumulator(rules=Rules(length=1, on_anomaly="drop")))
        whole = self.whole_loss(loop, train_step.arrays_with_rows(self.call.inputs))
        return whole.mean(length, is_replicated=train_step.num_replicas() > 1)

    def fp8(self) -> Overwritten:
        """Picks the FP8 scales among the variables that get a gradient."""
        return Overwritten([f"^{re.escape(name)}$" for name in self._fp8_names()])

    def _fp8_names(self) -> tuple[str, ...]:
        if not self.hparams:
            return ()
        weights = self.call.with_grad
        return trees.names(roles.only_fp8(weights, trees.restrict(self.hparams, weights)))

    def whole_loss(
        self, loop: Loop, batch: Arrays, replicas: Replicas | None = None, *, run: int = 1
    ) -> WholeLoss:
        """Pax's loss as a function of any number of rows, as the plan for `batch` needs it.

        Each `run` adjacent rows lie in one sub-batch.
        """
        given, count = train_step.rows_of(self.call.inputs), train_step.num_replicas()
        sub_batch_rows, fp8 = loop.rows_of(batch), self._fp8_names()

        def loss_fn(weights: Tree, arrays: Tree, *_: object) -> Outputs:
            rows = len(arrays[0])
            times, share = Fraction(rows, given), Fraction(run, rows)
            with nn.intercept_methods(Sized(times, rows // sub_batch_rows, share, fp8)):
                loss, aux = self.call.with_rows(arrays)._replace(with_grad=weights).forward()
            weight, outputs = self.weighing.declared(aux), outputs_of(aux)
            # Under pmap, Pax has weighed the replicas already, and the core will average them.
            return Outputs(
                loss=loss * count,
                weight=None if weight is None else weight / count,
                aux=outputs and outputs._replace(updated_vars={}, per_example=None),
                per_example=outputs and outputs.per_example,
                mutable=outputs and outputs.updated_vars,
            )

        return WholeLoss(
            loss_fn=loss_fn,
            loop=loop,
            weights=self.call.with_grad,
            overwritten=self.fp8(),
            is_apart=bool(train_step.replica_axis()),
            has_forced_weight=True,
            joins_per_example=True,
            batch=list(map(jnp.asarray, batch)),
            replicas=replicas,
        )


def require_exact(flaw: str | None) -> None:
    """Refuses a loss that has a reason not to be exact across steps."""
    if flaw:
        raise ValueError(
            f"Across steps this loss would not give the big batch's result, because {flaw}. Use "
            "mode='whole_windows', which sees all batches at once, or 'in_step', which splits one. "
            "To take each batch by itself, give exact=False."
        )
