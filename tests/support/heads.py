"""Language models' losses, with their heads as people write them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from splitting import integers, normal

from paxclip.optimizers._base.programs import Program

WIDTH, WORDS = 8, 53
xent = optax.softmax_cross_entropy_with_integer_labels


def weights(words=WORDS):
    shapes = {"table": (words, WIDTH), "layer": (WIDTH, WIDTH), "bias": (words,)}
    shapes |= {"head": (WIDTH, words), "teacher": (WIDTH, words)}
    return {name: normal(seed, *shape) / 2 for seed, (name, shape) in enumerate(shapes.items())}


def batch(rows=4, length=12, words=WORDS):
    lengths = np.random.default_rng(0).integers(length // 2, length + 1, (rows, 1))
    mask = np.float32(np.arange(length) < lengths)
    return {"ids": integers(1, words, rows, length), "mask": mask, "reward": normal(2, rows)}


def features(w, x):
    """Each token reads those before it, so the model itself cannot be tiled."""
    sharding = getattr(getattr(x["ids"], "aval", None), "sharding", None)
    named = {"out_sharding": sharding.spec} if sharding and any(sharding.spec) else {}
    return jnp.tanh(jnp.cumsum(w["table"].at[x["ids"]].get(**named), 1) @ w["layer"])


def masked(values, mask):
    return (values * mask).sum() / mask.sum()


def plain(w, x):
    return masked(xent(features(w, x) @ w["head"] + w["bias"], x["ids"]), x["mask"])


def tied(w, x):
    return masked(xent(jnp.einsum("btd,vd->btv", features(w, x), w["table"]), x["ids"]), x["mask"])


FROZEN = np.asarray(weights()["head"])


def frozen(w, x):
    return masked(xent(features(w, x) @ FROZEN, x["ids"]), x["mask"])


def capped(w, x):
    """With z-loss, and label smoothing on one-hot labels."""
    logits = 3 * jnp.tanh(features(w, x) @ w["head"] / 3)
    labels = optax.smooth_labels(jax.nn.one_hot(x["ids"], WORDS), 0.1)
    z_loss = jnp.square(jax.nn.logsumexp(logits, -1)).mean()
    return masked(optax.softmax_cross_entropy(logits, labels), x["mask"]) + 0.1 * z_loss


def shifted(w, x):
    logits, labels, mask = features(w, x) @ w["head"], x["ids"][:, 1:], x["mask"][:, 1:]
    accuracy = masked(logits[:, :-1].argmax(-1) == labels, mask)
    return masked(xent(logits[:, :-1], labels), mask), {"accuracy": accuracy}


def flat(w, x):
    logits = jax.nn.log_softmax(features(w, x) @ w["head"])[:, 1:].reshape(-1, WORDS)
    labels = x["ids"][:, :-1].ravel()
    return -logits[jnp.arange(len(labels)), labels].mean()


def padded_words(w, x):
    logits = features(w, x).reshape(-1, WIDTH) @ w["head"]
    return xent(logits[:, :50], x["ids"].ravel() % 50).mean()


def with_metrics(w, x):
    logits = features(w, x) @ w["head"]
    each = xent(logits, x["ids"])
    return masked(each, x["mask"]), {"each": each, "top": logits.max(), "spread": logits.std()}


def distilled(w, x):
    h = features(w, x)
    student, teacher = h @ w["head"], jax.lax.stop_gradient(h @ w["teacher"])
    distance = optax.kl_divergence(jax.nn.log_softmax(student), jax.nn.softmax(teacher))
    return masked(distance + xent(student, x["ids"]), x["mask"])


def dpo(w, x):
    scores = (-xent(features(w, x) @ w["head"], x["ids"]) * x["mask"]).sum(1) - x["reward"]
    chosen, rejected = jnp.split(scores, 2)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


def two_calls(w, x):
    def score(ids):
        return -xent(features(w, {"ids": ids}) @ w["head"], ids).sum(1)

    return -jax.nn.log_sigmoid(0.1 * (score(x["ids"]) - score(x["ids"][:, 4:]))).mean()


def grpo(w, x):
    logs = -xent(features(w, x) @ w["head"], x["ids"])
    ratio, advantage = jnp.exp((logs + 4) / 4), jax.nn.standardize(x["reward"])[:, None]
    each = -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    return ((each * x["mask"]).sum(1) / x["mask"].sum(1)).mean()


def noisy(w, x):
    logits = features(w, x) @ w["head"]
    return xent(logits + jax.random.gumbel(jax.random.key(0), logits.shape), x["ids"]).mean()


@jax.custom_vjp
def _fused(logits, labels):
    return xent(logits, labels)


_fused.defvjp(
    lambda logits, labels: (xent(logits, labels), (jax.nn.softmax(logits), labels)),
    lambda saved, g: ((saved[0] - jax.nn.one_hot(saved[1], WORDS)) * g[..., None], None),
)


def custom(w, x):
    return masked(_fused(features(w, x) @ w["head"], x["ids"]), x["mask"])


def mapped(w, x):
    return jax.vmap(lambda h, ids: xent(h @ w["head"], ids).mean())(features(w, x), x["ids"]).mean()


SUMS = [plain, tied, frozen, capped, shifted, flat, padded_words, with_metrics, distilled, noisy]
LOSSES = {loss.__name__: loss for loss in (*SUMS, dpo, two_calls, grpo, custom, mapped)}


def paired(loss):
    """The same with an `aux` in any case."""

    def function(w, x):
        result = loss(w, x)
        return result if isinstance(result, tuple) else (result, {})

    return function


def _walk(jaxpr, turns=1):
    for eqn in jaxpr.eqns:
        yield eqn, turns
        for value in jax.tree.leaves(eqn.params, lambda x: hasattr(x, "eqns")):
            if hasattr(value, "eqns"):
                yield from _walk(value, turns * eqn.params.get("length", 1))


def with_words(function, *args, words=WORDS, width=WIDTH):
    """The most tokens that an array has logits for, and the tokens of all products with them."""
    most = products = 0
    for eqn, turns in _walk(Program.of(function, *args).jaxpr):
        shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
        logits = [x for x in shapes if words in x and sorted(x[-2:]) != [width, words]]
        tokens = max((math.prod(x) // words for x in logits), default=0)
        most = max(most, tokens)
        products += turns * tokens * (eqn.primitive.name == "dot_general")
    return most, products
