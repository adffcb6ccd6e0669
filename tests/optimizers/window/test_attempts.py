"""A split loss's window: the last pass adds, the verdicts follow, and enough must be kept."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import anomalies, assert_no_step, close, equations

from paxclip import optimizers
from paxclip.optimizers import Guard, accumulate_value_and_grad

ROWS = np.float32([1, 2, 4, 8])


class Marked(Guard):
    """Leaves an `atan` in the program wherever it is asked."""

    needs_window_norms = False

    def reject_sub_batch(self, state, sample):
        return jnp.arctan(sample.norm) > 2


def test_no_guard_runs_in_the_loop_that_runs_the_model():
    grad_fn = accumulate_value_and_grad(
        lambda w, x: jnp.tanh(w * x).mean(), num_sub_batches=4, guard=Marked()
    )
    program = jax.make_jaxpr(lambda w: grad_fn(w, ROWS, state=grad_fn.init(w)))(1.0)
    scans = [eqn.params["jaxpr"] for eqn in equations(program) if eqn.primitive.name == "scan"]
    marks = [{eqn.primitive.name for eqn in equations(scan)} & {"tanh", "atan"} for scan in scans]
    assert list(filter(None, marks)) == [{"tanh"}, {"atan"}]


def divisor(x):
    """From 3 rows on it follows a law, which would give 0 for one row."""
    return len(x) - 1 if len(x) > 2 else 5


def spoiled(*rows):
    return np.where(np.isin(np.arange(4), rows), np.nan, ROWS)


def test_a_window_with_fewer_sub_batches_than_are_proved_makes_no_step():
    def loss_fn(w, x):
        return jnp.square(w * x).sum() / divisor(x)

    grad_fn = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))
    close(grad_fn(1.0, spoiled(0)).grads, jax.grad(loss_fn)(1.0, ROWS[1:]))
    for rows in [(0, 2), (0, 1, 2), (0, 1, 2, 3)]:
        assert_no_step(result := grad_fn(1.0, spoiled(*rows)))
        assert anomalies(result) == {"nan": len(rows)}
        assert np.isnan(result.loss)
        assert optimizers.metrics(result.state)["sub_batches/skipped_windows"] == 1


def test_padding_that_holds_a_nan_counts_among_the_sub_batches_that_are_left_out():
    def loss_fn(w, x, mask):
        return (w * x * mask).sum() / mask.sum() / divisor(x)

    grad_fn = jax.jit(accumulate_value_and_grad(loss_fn, num_sub_batches=4))
    mask = np.float32([0, 0, 1, 1])
    close(grad_fn(1.0, spoiled(0), mask).grads, 3)
    for rows in [(0, 1), (0, 2)]:
        assert_no_step(result := grad_fn(1.0, spoiled(*rows), mask))
        assert anomalies(result) == {"nan": 1}
