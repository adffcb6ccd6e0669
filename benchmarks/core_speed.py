"""The core beside optax, on the newest JAX. Arguments name the sections to run."""

import functools
import os
import sys
from typing import Any

import harness
import jax
import models
import optax
import steps
from harness import Contender, K, problem, race, require_agreement, show, size
from models import matrices
from steps import adam, multi_steps, ours

from paxclip import optimizers

ON_CPU = jax.default_backend() == "cpu"
# At 21M weights an accelerator mostly waits for kernels to be launched, so it gets more.
SIDE = int(os.environ.get("BENCH_SIDE", 1024 if ON_CPU else 4096))
WEIGHTS = f"{20 * SIDE**2 / 1e6:.0f}M weights"


def optimizing(tx: Any, params: Any, gradients: Any, **options: Any) -> Contender:
    """The optimizer alone, with a call for each gradient."""
    return steps.optimizing(tx, len(gradients), **options).on(params, gradients)


def weights_agree(*contenders: Contender) -> Any:
    """A check that these contenders hold the same weights."""
    return lambda: require_agreement(*(each.state[0] for each in contenders))


def window() -> None:
    """The optimizer alone, over one window."""
    params, gradients = problem(matrices(20, SIDE))
    own, peer = (optimizing(tx, params, gradients) for tx in (ours(), multi_steps()))
    by_update = optimizing(ours(), params, gradients, by_update=True)
    floors = {
        name: harness.in_turn(*(step.on(params, gradients) for step in steps.floor(clip)))
        for name, clip in (
            ("floor", optax.clip_by_global_norm),
            ("floor with our clip", optimizers.clip_by_global_norm),
        )
    }
    contenders = {"paxclip": own, "by update": by_update, "MultiSteps": peer, **floors}
    agree = weights_agree(own, by_update, peer)
    time = race(f"One window: K=8, {WEIGHTS}, Adam", contenders, agree)
    show("MultiSteps / paxclip", time["MultiSteps"] / time["paxclip"], least=5 if ON_CPU else 1.4)
    show("MultiSteps / paxclip by update", time["MultiSteps"] / time["by update"])
    show("paxclip / floor", time["paxclip"] / time["floor"], most=1.4 if ON_CPU else 1.55)
    show("paxclip / floor with our clip", time["paxclip"] / time["floor with our clip"])
    state = own.state[1]
    show(
        "state beyond Adam's, in weights",
        (size(state) - size(state.inner)) / size(params),
        most=1.001,
    )
    show("temporaries, in weights", own.temporary_bytes / size(params))
    show("MultiSteps's temporaries, in weights", peer.temporary_bytes / size(params))


def guards() -> None:
    """What the guards and adaptive clippers add to a window."""
    params, gradients = problem(matrices(20, SIDE))
    every = [
        optimizers.skip_spikes(),
        optimizers.skip_spikes(level="window", name="windows"),
        optimizers.stop_after(100),
        optimizers.name_culprit(),
        optimizers.noise_scale(),
    ]
    variants = {
        "plain": ours(),
        "spike guard": ours(guard=every[0]),
        "all guards": ours(guard=every),
    }
    for clipper in (optimizers.zclip, optimizers.autoclip):
        inner = optax.chain(clipper(), optax.adam(1e-3))
        variants[clipper.__name__] = optimizers.accumulate(inner, num_sub_batches=K)
    contenders = {name: optimizing(tx, params, gradients) for name, tx in variants.items()}
    agree = weights_agree(contenders["plain"], contenders["all guards"])
    time = race("Guards and adaptive clippers: one window", dict(contenders), agree, rounds=41)
    for name in list(variants)[1:]:
        show(f"{name} / plain", time[name] / time["plain"], most=1.05)


def no_accumulation() -> None:
    """One optimizer step."""
    params, gradients = problem(matrices(20, SIDE))
    variants = {
        "optax's chain": adam(optax.clip_by_global_norm),
        "our chain": adam(optimizers.clip_by_global_norm),
        "with the guard": ours(1),
    }
    contenders = {name: optimizing(tx, params, gradients[:1]) for name, tx in variants.items()}
    time = race("No accumulation", dict(contenders), weights_agree(*contenders.values()), rounds=21)
    for name in list(variants)[1:]:
        show(f"{name} / optax's chain", time[name] / time["optax's chain"], most=1)


def in_step() -> None:
    """The gradient of a 4M-weight MLP, over sub-batches of 256 rows."""
    rows, (loss_fn, shapes, _) = 256, models.mlp(1024, 4)
    params = harness.random_tree(shapes, 0, 1e-3)

    def contenders(length: int) -> tuple[Contender, Contender]:
        batch = harness.random_tree({"x": (rows * length, 1024)}, 1)["x"]
        own = optimizers.accumulate_value_and_grad(loss_fn, num_sub_batches=length)
        peer = optax.microbatch(
            jax.grad(loss_fn), 1, rows, optax.microbatching.AccumulationType.MEAN
        )
        return (
            Contender(
                lambda state, x: (own(state[1], x).grads, state[1]), (params, params), [batch]
            ),
            Contender(lambda state, x: (peer(state[1], x), state[1]), (params, params), [batch]),
        )

    own, peer = contenders(K)
    time = race(
        "Inside one step: K=8", {"paxclip": own, "microbatch": peer}, weights_agree(own, peer), 21
    )
    show("paxclip / optax.microbatch", time["paxclip"] / time["microbatch"], most=1.1)
    show("temporaries / optax.microbatch's", own.temporary_bytes / peer.temporary_bytes, most=1)
    few, many = (contenders(length)[0].temporary_bytes for length in (4, 40))
    show("temporaries at K=40 / at K=4", many / few, most=1.001)


def scaling() -> None:
    """Ten times the weights, and ten times the variables."""
    for title, small, large in (
        ("Weights: 10M to 105M", matrices(10, 1024), {f"w{i}": (10240, 1024) for i in range(10)}),
        ("Variables: 200 to 2,000", matrices(200, 100), matrices(2000, 100)),
    ):
        pair = {n: optimizing(ours(), *problem(s)) for n, s in (("small", small), ("large", large))}
        time = race(title, dict(pair), rounds=5)
        show("time, large / small", time["large"] / time["small"])


def compiling() -> None:
    """The time to trace and compile one call of the optimizer."""
    for count, rounds in ((20, 7), (200, 3), (2000, 1)):
        params, gradients = problem(matrices(count, 100))
        pair = {"paxclip": ours(), "MultiSteps": multi_steps()}
        pair = {n: functools.partial(optimizing, tx, params, gradients) for n, tx in pair.items()}
        time = harness.compile_race(f"Compiling for {count} variables", pair, rounds)
        show("paxclip / MultiSteps", time["paxclip"] / time["MultiSteps"], most=1)


if __name__ == "__main__":
    harness.main([window, guards, no_accumulation, in_step, scaling, compiling], sys.argv[1:])
