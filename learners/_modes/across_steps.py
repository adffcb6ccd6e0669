"""Accumulation across Pax's steps."""

import jax
import jax.numpy as jnp

from paxclip.learners._modes import one_batch
from paxclip.learners._modes.mode import Job, Mode
from paxclip.learners._stock.forward_state import Fate, ForwardState
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import GradResult
from paxclip.optimizers._base import dtypes, trees
from paxclip.optimizers._base.trees import Tree
from paxclip.optimizers._pax import layout
from paxclip.optimizers._window.accumulator import Accumulator
from paxclip.optimizers._window.loop import Summed


class AcrossSteps(Mode):
    """Each batch is one sub-batch, and the open window is stored between the steps."""

    NAME = "across_steps"
    SPANS_STEPS = True
    ON_ANOMALY = "replace"
    STORES = (layout.BUFFER_KEY,)

    @property
    def steps_per_window(self) -> int:
        return self.length

    def gradient(self, job: Job) -> tuple[GradResult, Forward]:
        state = ForwardState.classified(job.call, job.hparams)
        mean = one_batch.mean_of(job.call, job.weighing, job.hparams, self.length)
        if job.weighing.exact:
            _require_flags(state, job.hparams)
            require_exact(mean.flaw or state.flaw_across_steps(job.call, self.length))
        (value, aux), grads, weight = one_batch.weighed(job.gradient, job.call, job.weighing, mean)
        return ((value, aux), grads), Forward.of(aux, weight, state)

    def sized(self, accumulator: Accumulator, summed: Summed | None) -> Accumulator:
        return accumulator

    def fate(self, weight: jax.Array, stepped: jax.Array) -> Fate:
        return Fate(weight, stepped, calls=self.length)

    def next_scales(self, entry: layout.Entry, old: Tree, new: Tree) -> Tree:
        """The window's maximum. A loss that is exact here does not read the scales."""
        is_open = (entry.ledger.position > 0) & (entry.ledger.weight != 0)
        largest = jax.tree.map(jnp.maximum, trees.like_structure(old, new), new)
        return dtypes.select(is_open, largest, new)


def _require_flags(state: ForwardState, hparams: Tree) -> None:
    if state.variables and hparams is None:
        raise ValueError(
            "This train step hides the variables' flags, so counters in the model would move on "
            "every batch: use paxml.trainer_lib.train_step_single_learner, or give exact=False."
        )


def require_exact(flaw: str | None) -> None:
    """Refuses a loss that has a reason not to be exact across steps."""
    if flaw:
        raise ValueError(
            f"Across steps this loss would not give the big batch's result, because {flaw}. Use "
            "mode='whole_windows', which sees all batches at once, or 'in_step', which splits one. "
            "To take each batch by itself, give exact=False."
        )
