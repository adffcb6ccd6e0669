"""No accumulation."""

import jax.numpy as jnp

from paxclip.learners._modes.mode import Job, Mode
from paxclip.learners._stock import train_step
from paxclip.learners._stock.forward_state import ForwardState
from paxclip.learners._stock.handover import Forward
from paxclip.learners._stock.train_step import GradResult


class Plain(Mode):
    """Each batch makes a step, as in Pax. Its weight only informs the guards."""

    IS_PAXS = True

    def gradient(self, job: Job) -> tuple[GradResult, Forward]:
        (value, aux), grads = job.call.run(train_step.own_grad_fn(job.gradient))
        # Weighing by the data would void DP-SGD's bound on what one example can change.
        is_private = isinstance(job.gradient, train_step.DP_GRADIENTS)
        weight = None if is_private else job.weighing.declared(aux)
        if weight is not None:  # As in Pax, it decides nothing.
            weight = jnp.where((weight > 0) & jnp.isfinite(weight), weight, 1)
        return ((value, aux), grads), Forward.of(aux, weight, ForwardState.of(job.call))
