"""What the core's train step costs on replicas. Arguments name the sections.

`gpu_check.py` takes the same counts from the H100's compiler.
"""

import functools
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import harness
import jax
import links
import models
import numpy as np
import optax
import split_losses
import steps
import traffic
from harness import K, show
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from split_losses import OURS

from paxclip.optimizers._base.in_place import Layer
from paxclip.optimizers._window.describing import Describer
from paxclip.optimizers._window.meter import Meter
from paxclip.optimizers._window.sharding import WeightSharding

MODEL = models.transformer(256, 4, 256, 128)
AXES = ("replica", "shard")


def _mesh(devices: Sequence[Any], shards: int = 1, kind: AxisType = AxisType.Auto) -> Mesh:
    return Mesh(np.reshape(devices, (-1, shards)), AXES, axis_types=(kind, kind))


def _ways(model: models.Model, mesh: Mesh, tx: Any = None) -> dict[str, steps.Step]:
    """On an automatic mesh, paxclip must be told the replicas' axis."""
    is_told = mesh.shape["replica"] > 1 and not mesh.explicit_axes
    options = {"axis_name": "replica", "mesh": mesh} if is_told else {}
    return steps.inside_one_step(model.loss, tx, **options)


def _compiled(step: steps.Step, model: models.Model, mesh: Mesh, rows: int) -> Any:
    """Each device has so many rows of a sub-batch. Matrices are sharded over the second axis."""
    is_sharded = mesh.shape["shard"] > 1

    def placed(leaf: Any) -> Any:
        spec = P("shard") if is_sharded and leaf.ndim == 2 else P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    state = jax.tree.map(placed, jax.eval_shape(step.init, models.weights(model.shapes)))
    by_rows = NamedSharding(mesh, P(AXES if is_sharded else "replica"))
    shape = (K * rows * mesh.size, *model.row.shape)
    batch = jax.ShapeDtypeStruct(shape, model.row.dtype, sharding=by_rows)
    same = jax.tree.map(lambda leaf: leaf.sharding, state)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(step.function, donate_argnums=0, out_shardings=same).trace(state, batch)
        platform = mesh.devices.flat[0].platform.replace("gpu", "cuda")
        return traced.lower(lowering_platforms=(platform,)).compile()


def bytes_sent(devices: Sequence[Any] = ()) -> None:
    """The bytes that cross between replicas in one step."""
    devices, sgd = devices or jax.devices(), optax.sgd(1.0)
    for title, mesh in {
        "Four replicas on an automatic mesh": _mesh(devices),
        "The same on an explicit mesh": _mesh(devices, kind=AxisType.Explicit),
        "Two slices, with the weights sharded within each": _mesh(devices, shards=2),
    }.items():
        ways = {"big batch": steps.training(jax.value_and_grad(MODEL.loss), sgd)}
        sent = {
            name: traffic.sent(_compiled(step, MODEL, mesh, 2).as_text(), mesh.shape["shard"])
            for name, step in (ways | _ways(MODEL, mesh, sgd)).items()
        }
        whole = sent.pop("big batch")
        print(f"\n{title}: bytes between replicas, against the big batch's {whole / 1e6:.1f} MB")
        for name, each in sent.items():
            show(name, each / whole, most=1.15 if name in OURS else None)


def copies(devices: Sequence[Any] = ()) -> None:
    """Temporaries beside the sum, under SGD and with few rows, so that nothing hides them."""
    devices = devices or jax.devices()
    for title, model, most in (
        ("24 stacked layers under remat", models.stacked(512, 24), 0.3),
        # One copy, with room for the activations and the fingerprints.
        ("A table of 100,000 rows", models.table(100_000, 128), 1.05),
    ):
        for mesh in (_mesh(devices[:1]), _mesh(devices)):
            print(f"\n{title}, on {mesh.size} device(s): copies of the weights beside the sum")
            for name, step in _ways(model, mesh, optax.sgd(1.0)).items():
                held = _compiled(step, model, mesh, 4).memory_analysis().temp_size_in_bytes
                show(name, held / (4 * model.weights) - 1, most=most if name in OURS else None)


def norms() -> None:
    """The error of a sub-batch's norm on two replicas. It downloads distilbert/distilgpt2."""
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
    import finetune_gpt2 as example
    import gpt2
    from flax import nnx

    model, tokenizer = gpt2.load("distilbert/distilgpt2")
    model.eval()
    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    rows, _ = example.paragraphs(lambda text: tokenizer.encode(text).ids, 32)
    gradient = jax.grad(lambda w, rows: example.loss_fn(nnx.merge(graph, w, rest), rows))
    of_replicas = jax.jit(jax.vmap(gradient, (None, 0)))

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None), out_axes=None, axis_name="replica")
    def estimate(leaves: list[jax.Array], number: jax.Array) -> jax.Array:
        describer = Describer(Meter(), WeightSharding(("replica",)), leaves)
        terms = dict(enumerate(leaves))
        return describer.norms([describer(terms, Layer(dict.fromkeys(terms, ())), number)]).total

    errors: dict[str, list[float]] = {}
    for at in range(12):  # Each replica has one paragraph, and each sub-batch gets 16 numbers.
        grads = of_replicas(weights, rows[2 * at : 2 * at + 2, None])
        for name, tree in {"all": grads, "the tied embeddings and head": grads["wte"]}.items():
            leaves = jax.tree.leaves(tree)
            norm = np.sqrt(sum(np.square(np.add(*np.asarray(x))).sum(dtype=float) for x in leaves))
            found = [estimate(leaves, np.int32(16 * at + n)) for n in range(16)]
            errors.setdefault(name, []).extend(100 * (np.array(found) / norm - 1))
    for name, each in errors.items():
        print(f"\ndistilgpt2, {name}: the error of a norm in {len(each)} trials, in percent")
        show("mean", np.mean(each))
        show("standard deviation", np.std(each))
        show("largest", np.abs(each).max(), most=2)


def link() -> None:
    """The time of a step with Adam on two processes, with 256 tokens a sub-batch on each."""
    if links.HOST is None:
        links.start("link")
        return
    mesh = _mesh(jax.devices())
    params, batch = jax.device_get(split_losses.problem(MODEL, rows=4))
    placed = functools.partial(jax.device_put, device=NamedSharding(mesh, P()))
    batch = jax.device_put(batch, NamedSharding(mesh, P("replica")))
    ways = {"big batch": split_losses.big_batch(MODEL.loss), **_ways(MODEL, mesh)}
    contenders = {
        name: harness.Contender(step.function, placed(jax.device_get(step.init(params))), [batch])
        for name, step in ways.items()
    }
    harness.in_turn(*contenders.values())()
    split_losses.same_gradient(*(contenders[name] for name in ("big batch", *OURS)))()
    links.race(dict(contenders), "bare scan", OURS)


if __name__ == "__main__":
    links.set_up(devices=4)
    harness.main([bytes_sent, copies, norms, link], sys.argv[1:])
