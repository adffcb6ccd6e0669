"""The fine-tuning example beside optax's accumulators, and float16 beside float32.

Arguments name the sections. All but `float16` download distilbert/distilgpt2.
"""

import functools
import pathlib
import sys
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from harness import Contender, race, show

from paxclip import optimizers

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import finetune_gpt2 as example
import gpt2

K, ROWS, LENGTH = 4, 16, 64
INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))


def _the_example(model: Any, wrt: Any, batch: jax.Array) -> Contender:
    trainer = example.Trainer(model, optax.sgd(1.0), wrt=wrt)
    graph, *state = nnx.split(trainer, wrt, ...)

    def step(state: Any, rows: jax.Array) -> Any:
        trainer = nnx.merge(graph, *state)
        trainer.step(rows, K)
        return nnx.split(trainer, wrt, ...)[1:]

    return Contender(step, tuple(state), [batch])


def _peers(model: Any, wrt: Any, batch: jax.Array) -> dict[str, Contender]:
    """Each state starts with the trained weights."""
    graph, params, frozen = nnx.split(model, wrt, ...)

    def mean(params: Any, frozen: Any, rows: jax.Array) -> Any:
        tokens = jnp.sum(rows[:, 1:] != example.PADDING)
        return example.loss_fn(nnx.merge(graph, params, frozen, copy=True), rows), tokens

    def slope(params: Any, frozen: Any, rows: jax.Array) -> Any:
        return jax.grad(mean, has_aux=True)(params, frozen, rows)

    def summed(params: Any, frozen: Any, rows: jax.Array) -> Any:
        return jax.grad(lambda p: jnp.multiply(*mean(p, frozen, rows)))(params)

    def microbatch(*given: Any) -> Any:
        total = optax.microbatch(summed, argnums=2, microbatch_size=ROWS // K)(*given)
        tokens = jnp.sum(given[2][:, 1:] != example.PADDING)
        return jax.tree.map(lambda x: x / tokens, total), tokens

    def stepping(gradient: Any, tx: Any, inputs: list[jax.Array]) -> Contender:
        def step(state: Any, rows: jax.Array) -> Any:
            params, frozen, opt_state = state
            grads, tokens = gradient(params, frozen, rows)
            weight = {"loss_weight": tokens} if tx is across else {}
            params, opt_state = optimizers.apply_gradients(tx, grads, opt_state, params, **weight)
            return params, frozen, opt_state

        return Contender(step, (params, frozen, tx.init(params)), inputs)

    parts = [batch[index::K] for index in range(K)]
    ours = optax.chain(optimizers.clip_by_global_norm(1.0), optax.sgd(1.0))
    across = optimizers.accumulate(ours, num_sub_batches=K, guard=optimizers.skip_spikes())
    return {
        "big batch": stepping(slope, INNER, [batch]),
        "paxclip across steps": stepping(slope, across, parts),
        "MultiSteps": stepping(slope, optax.MultiSteps(INNER, K), parts),
        "microbatch": stepping(microbatch, INNER, [batch]),
    }


def _compare(title: str, wrt: Any, lora_rank: int, *, with_dropout: bool = False) -> None:
    """Peers that see one sub-batch at a time cannot draw the big batch's dropout masks."""
    model, tokenizer = gpt2.load("distilbert/distilgpt2", lora_rank=lora_rank)
    if not with_dropout:
        model.eval()
    batch = jnp.asarray(example.paragraphs(lambda t: tokenizer.encode(t).ids, LENGTH)[0][:ROWS])
    before, contenders = jax.tree.leaves(nnx.state(model, wrt)), _peers(model, wrt, batch)
    contenders["the example"] = _the_example(model, wrt, batch)
    errors = {}

    def gap(first: Any, second: Any) -> float:
        pairs = zip(*map(jax.tree.leaves, (first, second)), strict=True)
        return float(np.sqrt(sum(np.sum(np.square(a - b), dtype=np.float64) for a, b in pairs)))

    def measure() -> None:
        wanted = contenders["big batch"].state[0]
        for name, each in contenders.items():
            errors[name] = gap(each.state[0], wanted) / gap(wanted, before)

    time = race(title, dict(contenders), measure, rounds=5)
    peer = contenders["microbatch"]
    for name, own in contenders.items():
        print(
            f"  {name}: off by {errors[name]:.1e}; against microbatch, time "
            f"{time[name] / time['microbatch']:.2f}, compile time "
            f"{own.compile_seconds / peer.compile_seconds:.2f}, temporaries "
            f"{own.temporary_bytes / peer.temporary_bytes:.2f}"
        )
    show("the example's error / 1e-5", errors["the example"] / 1e-5, most=1)


def full() -> None:
    """All 82M weights are trained."""
    _compare(f"distilgpt2 in full: one SGD step on {ROWS} paragraphs, K={K}", nnx.Param, 0)


def lora() -> None:
    """Only LoRA's weights are trained."""
    _compare("The same with LoRA of rank 8", nnx.LoRAParam, 8)


def dropout() -> None:
    """All weights are trained with dropout on, as the example trains them."""
    _compare("distilgpt2 in full, with dropout", nnx.Param, 0, with_dropout=True)


def _from_scratch(dtype: str, seed: int, steps: int) -> tuple[float, np.ndarray]:
    """Returns the held-out loss, and for each step whether it overflowed."""
    config = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config |= {"layer_norm_epsilon": 1e-5, "resid_pdrop": 0.0}
    train, held_out = example.paragraphs(str.encode, LENGTH)
    trainer = example.Trainer(
        gpt2.GPT2(config, dtype=dtype, rngs=nnx.Rngs(seed)),
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, 100, steps)),
        wrt=nnx.Param,
        loss_scale="dynamic" if dtype == "float16" else None,
    )

    @nnx.jit
    @functools.partial(nnx.scan, in_axes=(nnx.Carry, 0))
    def run(trainer: Any, rows: jax.Array) -> Any:
        trainer.step(rows, K)
        return trainer, optimizers.metrics(trainer.window).get("loss_scale/overflowed", False)

    trainer, lost = run(trainer, np.random.default_rng(seed).choice(train, (steps, 2 * K)))
    return example.held_out_loss(trainer.model, held_out), np.asarray(lost)


def float16(steps: int = 4000) -> None:
    """A small GPT-2 learns bytes. The scale has settled once it has first had to fall."""
    print(f"\nfloat16 against float32, {steps} steps")
    for seed in range(3):
        (wide, _), (half, lost) = (_from_scratch(t, seed, steps) for t in ("float32", "float16"))
        if not lost.any():
            raise SystemExit("The scale never reached its limit, so the run shows nothing.")
        settled = lost[np.argmax(lost) :]
        print(f"  seed {seed}: held-out loss {half:.4f} and {wide:.4f}; {lost.sum()} overflows")
        show("  difference in %", 100 * abs(half / wide - 1), most=1)
        show(f"  % of the last {len(settled)} steps lost", 100 * settled.mean(), most=2)


if __name__ == "__main__":
    with jax.default_matmul_precision("float32"):
        harness.main([full, lora, dropout, float16], sys.argv[1:])
