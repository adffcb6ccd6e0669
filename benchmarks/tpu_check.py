"""Compiles the core for 256 TPU v5e chips, and reports memory and collectives. Nothing runs."""

import collections
import math
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import steps
from harness import K
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import Step

from paxclip import optimizers

CHIPS, MOST_TEMPORARIES = 256, 0.1
MESH = Mesh(
    np.array(topologies.get_topology_desc("v5e:16x16", "tpu").devices).reshape(64, 4),
    ("data", "mdl"),
)


def sharding(leaf: Any) -> NamedSharding:
    """Matrices are split over the whole mesh, and the rest is replicated."""
    return NamedSharding(MESH, P("data", "mdl") if leaf.ndim == 2 else P())


def compile_step(step: Step, params: Any, inputs: Any, label: str) -> tuple[float, dict[str, int]]:
    """Prints and returns the temporaries, in weight shards, and each collective's largest array."""
    state = jax.eval_shape(step.init, params)
    shardings = jax.tree.map(sharding, (state, inputs))
    jitted = jax.jit(
        step.function, in_shardings=shardings, out_shardings=shardings[0], donate_argnums=0
    )
    compiled = jitted.lower(state, inputs).compile()
    shard = harness.size(params) / CHIPS
    temporaries = compiled.memory_analysis().temp_size_in_bytes / shard
    largest: dict[str, int] = collections.defaultdict(int)
    for kind, elements in harness.collectives(compiled):
        largest[kind] = max(largest[kind], elements)
    found = ", ".join(f"{kind} {count:,}" for kind, count in sorted(largest.items()))
    print(
        f"| {label} | {temporaries:.2f} | {temporaries * shard / 2**20:,.0f} | {found} |",
        flush=True,
    )
    return temporaries, largest


def weights(count: int, megabytes_per_chip: int) -> Any:
    """Square matrices, as shapes."""
    side = math.isqrt(megabytes_per_chip * 2**20 // 4 * CHIPS) // 1024 * 1024 + 1024
    return {f"w{i}": jax.ShapeDtypeStruct((side, side), jnp.float32) for i in range(count)}


def in_step(params: Any) -> list[tuple[float, dict[str, int]]]:
    """A whole train step of an MLP: ours at two lengths, `optax.microbatch` and a bare scan."""
    rows, width = 1024, params["w0"].shape[0]

    def loss_fn(params: Any, x: jax.Array) -> jax.Array:
        for weight in params.values():
            x = jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P("data")))
            x = jax.lax.with_sharding_constraint(jnp.tanh(x @ weight), sharding(x))
        return jnp.mean(x**2)

    def run(step: Step, length: int, label: str) -> tuple[float, dict[str, int]]:
        batch = jax.ShapeDtypeStruct((rows * length, width), jnp.float32)
        return compile_step(step, params, batch, f"{label}, K={length}")

    own, peer = (steps.adam(each.clip_by_global_norm) for each in (optimizers, optax))
    results = [run(steps.in_step(loss_fn, own, k), k, "Whole MLP step, in-step") for k in (K, 40)]
    run(steps.microbatch(loss_fn, peer, rows), K, "The same, `optax.microbatch`")
    run(steps.bare_scan(loss_fn, peer), K, "The same, a bare scan")
    return results


def main() -> None:
    """Prints the table, and fails where a promise is broken."""
    print("| Program | Temporaries, in weight shards | In MB | Largest collective, in elements |")
    print("|---|---|---|---|")
    failures = []
    for count, megabytes in ((8, 32), (8, 128), (8, 2), (128, 2)):
        params, label = weights(count, megabytes), f"{count} variables of {megabytes} MB a chip"
        own, peer = (steps.optimizing(tx) for tx in (steps.ours(), steps.multi_steps()))
        temporaries, largest = compile_step(own, params, params, f"`accumulate`, {label}")
        compile_step(peer, params, params, f"`MultiSteps`, {label}")
        if megabytes >= 32 and temporaries > MOST_TEMPORARIES:
            failures.append(f"{label}: {temporaries:.2f} weight shards of temporaries")
        if set(largest) != {"all-reduce"} or largest["all-reduce"] > 3 * count:
            failures.append(f"{label}: collectives beyond three scalars a variable")
    if any("all-to-all" in largest for _, largest in in_step(weights(8, 32))):
        failures.append("in-step: rows move between chips")
    if failures:
        raise SystemExit("Failed: " + "; ".join(failures))


if __name__ == "__main__":
    main()
