import jax
import jax.numpy as jnp
import pytest
from whole_losses import BATCH, CASES, PARAMS, errors, pairs, spoiled

from paxclip import optimizers
from paxclip.optimizers import Loss
from paxclip.optimizers._split.sizes import scalars

pytestmark = pytest.mark.slow


def check(loss_fn, batch=BATCH, params=PARAMS, **options):
    options = {"num_sub_batches": 4, "exact": False} | options
    return optimizers.check_accumulation(loss_fn, params, batch, **options)


def by_tokens(params, batch):
    return errors(params, batch).sum() / batch["mask"].sum()


def weighted(loss_fn):
    return lambda p, b, **given: Loss(loss_fn(p, b, **given), b["mask"].sum())


def test_a_right_loss_matches_also_with_weights_in_half_precision():
    result = check(weighted(by_tokens), params=jax.tree.map(jnp.bfloat16, PARAMS))
    assert (result.matches, result.cause, result.tolerance) == (True, None, 1e-5)
    assert "is a match" in str(result)


def test_a_loss_that_computes_in_half_precision_gets_room_for_its_rounding():
    result = check(weighted(lambda p, b: by_tokens(*jax.tree.map(jnp.bfloat16, (p, b)))))
    assert (result.matches, result.tolerance) == (True, 0.02)


@pytest.mark.parametrize(
    ("loss_fn", "cause", "remedy"),
    [
        (by_tokens, "wrong weight", "Loss(value, weight)"),
        (weighted(lambda p, b: errors(p, b).mean()), "wrong weight", "without a weight"),
        (lambda p, b: errors(p, b).sum(), "summed loss", "divide it"),
        (weighted(CASES["two means"]), "several terms", "exact=False out"),
        (weighted(CASES["load balancing"]), "mixed examples", "exact=False out"),
        (CASES["InfoNCE"], "mixed examples", "exact=False out"),
        (pairs, "split groups", "group_size=2"),
    ],
)
def test_it_names_the_cause(loss_fn, cause, remedy):
    result = check(loss_fn)
    assert (result.matches, result.cause) == (False, cause)
    assert remedy in str(result)
    assert check(loss_fn, exact=True).matches


def test_groups_mend_a_loss_over_pairs():
    assert check(pairs, group_size=2).matches


def test_randomness_and_state():
    def noisy(params, batch, key):
        return by_tokens(params, batch) * jax.random.uniform(key)

    def counting(params, batch, mutable):
        return Loss(errors(params, batch).mean() * mutable, mutable=mutable + 1)

    assert check(weighted(noisy), key=jax.random.key(0)).cause == "randomness"
    assert check(counting, mutable=jnp.ones(())).cause == "moving state"


def test_a_sub_batch_that_divides_by_zero_and_a_bad_big_batch():
    assert check(by_tokens, spoiled(slice(0, None, 4), 0, "mask")).cause == "anomaly"
    with pytest.raises(ValueError, match="nothing to compare"):
        check(by_tokens, spoiled([0]))


SMALL = {"x": jnp.arange(8.0) / 4, "m": jnp.array([0.0, 1, 2, 2, 0, 0, 1, 2])}


def test_a_forgotten_weight_is_named_in_a_small_model():
    def bare(w, batch):
        return jnp.sum(jnp.tanh(w * batch["x"]) * batch["m"]) / jnp.maximum(batch["m"].sum(), 1)

    found = optimizers.check_accumulation(bare, 1.0, SMALL, num_sub_batches=4, exact=False)
    assert found.cause == "wrong weight"
    assert f"the count at {__file__}:{bare.__code__.co_firstlineno + 1}" in found.why


def test_a_mask_in_half_precision_does_not_widen_the_tolerance():
    def coupled(w, batch):
        y = w * batch["x"]
        return jnp.mean(y * batch["m"].astype(jnp.bfloat16)) + 0.03 * y.var()

    found = optimizers.check_accumulation(coupled, 1.0, SMALL, num_sub_batches=4, exact=False)
    assert (found.matches, found.distance < 0.02) == (False, True)


def test_keys_in_the_batch_or_in_a_closure():
    def own_keys(params, batch):
        noise = jax.vmap(lambda key: jax.random.uniform(key, (5,)))(batch["keys"])
        return jnp.mean(errors(params, batch) * noise)

    def closed_over(params, batch):
        noise = jax.random.uniform(jax.random.key(0), batch["mask"].shape)
        return jnp.mean(errors(params, batch) * noise)

    batch = BATCH | {"keys": jax.random.split(jax.random.key(0), 32)}
    assert check(own_keys, batch).matches
    assert check(own_keys, batch, exact=True).matches
    assert check(closed_over, exact=True).matches
    assert check(closed_over).cause == "randomness"


def test_what_can_still_be_wrong_with_a_split_loss():
    def hardware(params, batch):
        noise = jax.random.uniform(jax.random.key(0, impl="rbg"), batch["mask"].shape)
        return jnp.mean(errors(params, batch) * noise)

    @optimizers.row_wise
    def centred(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return x * jax.pure_callback(lambda x: x - x.mean(0), shape, jax.lax.stop_gradient(x))

    def false_word(params, batch):
        return jnp.square(centred(errors(params, batch))).mean()

    assert check(hardware, exact=True).cause == "randomness"
    found = check(false_word, exact=True)
    assert (found.cause, found.remedy) == ("mixed examples", "remove row_wise")


def test_it_also_drops_a_sub_batch(monkeypatch):
    def by_rows(params, batch):
        return errors(params, batch).mean()

    found = check(by_rows, exact=True)
    assert found.matches
    assert found.dropped_distance < 1e-5
    assert "with a sub-batch dropped" in str(found)
    assert check(pairs, exact=True).dropped_distance < 1e-5
    assert (
        check(lambda p, b: jnp.sort(errors(p, b), 0)[0].sum(), exact=True).dropped_distance is None
    )
    # A mean that kept its divisor would still match on all rows.
    monkeypatch.setattr(scalars.Law, "at", lambda law, share: law.constant.value)
    found = check(by_rows, exact=True)
    assert (found.cause, found.dropped_distance) == ("dropping", pytest.approx(0.25, 1e-3))
