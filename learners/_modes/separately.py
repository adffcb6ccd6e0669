"""The window of `exact=False`, which takes each sub-batch for a batch of its own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from paxml import sgf

from paxclip.learners._modes import merge
from paxclip.learners._modes.in_one_step import InOneStep
from paxclip.learners._modes.job import Job
from paxclip.learners._stock import forward_state, train_step
from paxclip.learners._stock.forward_state import ForwardState, Merged
from paxclip.optimizers._base import joining, trees
from paxclip.optimizers._base.stages import StageState
from paxclip.optimizers._base.trees import Arrays
from paxclip.optimizers._split import sharing
from paxclip.optimizers._window import on_replicas, whole_loss
from paxclip.optimizers._window.loop import Summed
from paxclip.optimizers._window.plain import Pass, PlainWindow


class Separately(InOneStep):
    """Takes the weighted mean of the sub-batches' own gradients."""

    def __post_init__(self) -> None:
        super().__post_init__()
        call, hparams = self.job.call, self.job.hparams
        self._variables = ForwardState.classified(call, hparams if self._loop.length > 1 else None)
        # Each batch then stands as one row, so that its arrays may have any shapes.
        self._is_stacked = bool(self.batches) and not all(train_step.have_rows(call.inputs))

    def _add(self, state: StageState) -> tuple[Summed, sgf.GradAuxInfo, Arrays]:
        call, loop, batch, replicas = self.job.call, self._loop, self._batch(), self.replicas
        if replicas and loop.length > 1 and (why := self._why_not_apart()):
            sharing.warn(replicas, why)
            replicas = None
        # Under pmap, Pax has weighed the replicas already.
        window = PlainWindow(loop=loop, weights=call.with_grad, overwritten=self.job.fp8(), axes=())
        added = on_replicas.plain(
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
        outputs = merge.reduced(added, rows * train_step.num_replicas(), loop, self.counts)
        aux = sgf.GradAuxInfo(aux_info=tuple(outputs), loss_weight=added.summed.weight)
        return added.summed, aux, added.next_values

    def _batch(self) -> Arrays:
        """The arrays from which the window cuts its sub-batches."""
        if not self.batches:
            self._loop.rows_of(self.job.call.inputs)
            return train_step.arrays_with_rows(self.job.call.inputs)
        by_leaf = zip(*map(jax.tree.leaves, self.batches), strict=True)
        if self._is_stacked:
            return [joining.stack(arrays) for arrays in by_leaf]
        return [jax.lax.collapse(joining.stack(arrays, 1), 0, 2) for arrays in by_leaf]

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

    def _outputs(
        self, aux: sgf.GradAuxInfo, weight: jax.Array, merged: Merged
    ) -> whole_loss.Outputs:
        if (paxs := train_step.outputs_of(aux)) is None:
            raise ValueError(train_step.NOT_PAXS_LOSS)
        rest = paxs._replace(updated_vars={}, per_example=None)
        mutable = self._variables.merge(merged, paxs.updated_vars)
        return whole_loss.Outputs(paxs.loss, weight, rest, mutable, paxs.per_example)

    def _forward(
        self, leaves: Arrays, rows: Arrays, key: jax.Array | None, merged: Merged
    ) -> whole_loss.Outputs:
        """One sub-batch's way forward, for the replicas to share out."""
        job = self._job(rows, key, merged)
        weights = trees.with_gradients(job.call.with_grad, leaves)
        loss, aux = job.call._replace(with_grad=weights).forward()
        weight = job.weighing.weight(job.mean(self._loop.length), aux)
        return self._outputs(job.gradient.process_aux_info(aux), weight, merged)._replace(loss=loss)

    def _passes(
        self, window: PlainWindow, forward: on_replicas.Forward, share: float
    ) -> Callable[..., Pass]:
        """`share` is the cotangent of the loss on one of the mesh's replicas."""

        def one_pass(rows: Arrays, key: jax.Array | None, merged: Merged) -> Pass:
            def loss(leaves: Arrays) -> tuple[jax.Array, whole_loss.Outputs]:
                outputs = forward(leaves, rows, key, merged)
                return outputs.loss * share, outputs

            if share == 1:  # The mesh has no replicas apart, so Pax's own `grad_fn` can run.
                job = self._job(rows, key, merged)
                ((_, aux), grads), weight = job.weighed(job.mean(self._loop.length))
                outputs = self._outputs(aux, weight, merged)
            else:
                leaves, outputs = jax.grad(loss, has_aux=True)(trees.gradients(window.weights))
                grads = trees.with_gradients(window.weights, leaves)
            weight, stacked = jnp.asarray(outputs.weight), (outputs.aux, outputs.per_example)
            # With no loss scale and no replicas to weigh, the window asks for no factor.
            return Pass(outputs.aux.loss, weight, stacked, outputs.mutable, lambda _: grads)

        return one_pass
