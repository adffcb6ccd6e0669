"""The window of `exact=False`, which takes each sub-batch for a batch of its own."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from paxclip.learners._modes import merge
from paxclip.learners._modes.job import Job
from paxclip.learners._stock import forward_state, train_step
from paxclip.learners._stock.forward_state import ForwardState, Merged
from paxclip.learners._stock.train_step import Outputs
from paxclip.optimizers._base import trees
from paxclip.optimizers._base.replicas import Replicas
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays, Tree
from paxclip.optimizers._split import sharing
from paxclip.optimizers._window import on_replicas, whole_loss
from paxclip.optimizers._window.loop import Loop, Summed
from paxclip.optimizers._window.plain import Pass, PlainWindow


@dataclasses.dataclass
class Separately:
    """Takes the weighted mean of the sub-batches' own gradients. See `InOneStep` for the fields."""

    job: Job
    loop: Loop
    batches: Sequence[Tree]
    counts: Sequence[str]

    def __post_init__(self) -> None:
        call, hparams = self.job.call, self.job.hparams
        self._variables = ForwardState.classified(call, hparams if self.loop.length > 1 else None)
        self._fp8 = self.job.fp8()
        # Each batch then stands as one row, so that its arrays may have any shapes.
        self._is_stacked = bool(self.batches) and not all(train_step.have_rows(call.inputs))

    def __call__(
        self, state: StageState, replicas: Replicas | None
    ) -> tuple[Summed, Outputs, Arrays]:
        """The window, its outputs and the next FP8 scales."""
        call, loop, batch = self.job.call, self.loop, self._batch()
        if replicas and loop.length > 1 and (why := self._why_not_apart()):
            sharing.warn(replicas, why)
            replicas = None
        # Under pmap, Pax has weighed the replicas already.
        window = PlainWindow(loop=loop, weights=call.with_grad, overwritten=self._fp8, axes=())
        summed, weights, (stacked, per_example), fp8 = on_replicas.plain(
            window,
            self._forward,
            self._passes,
            batch,
            replicas,
            state=state,
            key=call.key,
            mutable=Merged(self._variables.start, kept=jnp.zeros((), jnp.int32)),
            dims=[0] * len(batch),
        )
        # Pax has gathered all replicas' per-example outputs.
        rows = sum(map(train_step.rows_of, self.batches or [call.inputs]))
        rows *= train_step.num_replicas()
        stacked = stacked._replace(per_example=per_example)
        outputs = merge.reduced(stacked, weights, summed.kept, rows, loop, self.counts)
        return summed, outputs._replace(loss=summed.loss, updated_vars=summed.mutable.values), fp8

    def _batch(self) -> Arrays:
        """The arrays from which the window cuts its sub-batches."""
        if not self.batches:
            self.loop.rows_of(self.job.call.inputs)
            return train_step.arrays_with_rows(self.job.call.inputs)
        by_leaf = zip(*map(jax.tree.leaves, self.batches), strict=True)
        if self._is_stacked:
            return [jnp.stack(arrays) for arrays in by_leaf]
        return [jax.lax.collapse(jnp.stack(arrays, 1), 0, 2) for arrays in by_leaf]

    def _why_not_apart(self) -> str | None:
        """Why each replica cannot take its own part of a sub-batch's gradient, if it cannot."""
        if not train_step.is_standard(gradient := self.job.gradient):
            return f"gets its gradient from {type(gradient).__name__}, which may not be linear"
        if self._is_stacked:
            return "reads an array without rows, which may differ between the batches"
        return None

    def _job(self, rows: Arrays, key: jax.Array | None, merged: Merged) -> Job:
        """That of one sub-batch."""
        call = self.job.call
        if self._is_stacked:
            call = call._replace(inputs=trees.like_structure([x[0] for x in rows], call.inputs))
        else:
            call = call.with_rows(rows)
        no_grad = forward_state.placed(self._variables.seen(merged), call.no_grad)
        return self.job._replace(call=call._replace(no_grad=no_grad, key=key))

    def _outputs(self, paxs: Outputs, weight: jax.Array, merged: Merged) -> whole_loss.Outputs:
        return whole_loss.Outputs(
            loss=paxs.loss,
            weight=weight,
            aux=paxs._replace(updated_vars={}, per_example=None),
            mutable=self._variables.merge(merged, paxs.updated_vars),
            per_example=paxs.per_example,
        )

    def _forward(
        self, leaves: Arrays, rows: Arrays, key: jax.Array | None, merged: Merged
    ) -> whole_loss.Outputs:
        """One sub-batch's way forward, for the replicas to share out."""
        job = self._job(rows, key, merged)
        weights = trees.with_gradients(job.call.with_grad, leaves)
        loss, aux = job.call._replace(with_grad=weights).forward()
        weight = job.weight(job.mean(self.loop.length), aux)
        paxs = train_step.required_outputs(job.gradient.process_aux_info(aux))
        return self._outputs(paxs, weight, merged)._replace(loss=loss)

    def _passes(
        self, window: PlainWindow, forward: on_replicas.Forward, share: float
    ) -> Callable[..., Pass]:
        """`share` is the cotangent of the loss on one of the mesh's replicas."""

        def on_replica(rows: Arrays, key: jax.Array | None, merged: Merged) -> Pass:
            def loss(leaves: Arrays) -> tuple[jax.Array, whole_loss.Outputs]:
                outputs = forward(leaves, rows, key, merged)
                return outputs.loss * share, outputs

            leaves = trees.gradients(window.weights)
            grads, outputs = jax.grad(loss, has_aux=True)(leaves)
            return self._pass(outputs, trees.with_gradients(window.weights, grads))

        def as_in_pax(rows: Arrays, key: jax.Array | None, merged: Merged) -> Pass:
            job = self._job(rows, key, merged)
            ((_, aux), grads), weight = job.weighed(job.mean(self.loop.length))
            paxs = train_step.required_outputs(aux)
            return self._pass(self._outputs(paxs, weight, merged), grads)

        return as_in_pax if share == 1 else on_replica

    def _pass(self, outputs: whole_loss.Outputs, grads: Tree) -> Pass:
        # With no loss scale and no replicas to weigh, the window asks for no factor.
        stacked = outputs.aux, outputs.per_example
        weight = jnp.asarray(outputs.weight)
        return Pass(outputs.aux.loss, weight, stacked, outputs.mutable, lambda _: grads)
