"""Fine-tunes a pretrained GPT-2 in Flax NNX, in full or with LoRA, on text of uneven length.

The text is Python's reference manual, with one paragraph in each row. Run the same command again to
resume from the last checkpoint. The example needs the packages of paxclip's `models` group.
"""

import argparse
import functools
import pathlib
from pydoc_data import topics

import gpt2
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from paxclip import optimizers

PADDING, HELD_OUT = -1, 32


def loss_fn(model, rows):
    """The whole batch's mean over its real tokens, with dropout on."""
    ids, real = jnp.maximum(rows, 0), rows[:, 1:] != PADDING
    xent = optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:])
    return jnp.sum(xent * real) / real.sum()


class Trainer(nnx.Module):
    """Holds everything that a step changes. `wrt` picks the weights that are trained."""

    def __init__(self, model, base_optimizer, *, wrt, loss_scale=None):
        self.model = model
        self.make_grad_fn = functools.partial(
            optimizers.accumulate_value_and_grad,
            loss_fn,
            wrt=wrt,
            loss_scale=loss_scale,
            guard=[optimizers.skip_spikes(), optimizers.stop_after(100)],
        )
        self.window = nnx.data(self.make_grad_fn(num_sub_batches=1).init(model))
        inner = optax.chain(optimizers.clip_by_global_norm(1.0), base_optimizer)
        tx = optimizers.accumulate(inner, num_sub_batches=1)  # Makes no step where the weight is 0.
        self.optimizer = nnx.Optimizer(model, tx, wrt=wrt)

    def step(self, rows, num_sub_batches):
        grad_fn = self.make_grad_fn(num_sub_batches=num_sub_batches)
        result = grad_fn(self.model, rows, state=self.window)
        optimizers.apply_gradients(
            self.optimizer, result.grads, self.model, loss_weight=result.weight
        )
        self.window = result.state
        return result.loss


def make_step(num_sub_batches):
    return nnx.jit(lambda trainer, rows: trainer.step(rows, num_sub_batches), donate_argnums=0)


def paragraphs(encode, length):
    """Padded rows of tokens: those to train on, and those that are held out."""
    texts = {" ".join(p.split()) for text in topics.topics.values() for p in text.split("\n\n")}
    tokens = [list(encode(text))[: length + 1] for text in sorted(texts)]
    rows = [row + [PADDING] * (length + 1 - len(row)) for row in tokens if len(row) > 1]
    rows = np.random.default_rng(0).permutation(np.int32(rows))
    return rows[HELD_OUT:], rows[:HELD_OUT]


def held_out_loss(model, rows):
    model = nnx.clone(model)
    model.eval()
    return float(nnx.jit(loss_fn)(model, rows))


def main(flags):
    model, tokenizer = gpt2.load(flags.model, lora_rank=flags.lora_rank, dtype=flags.dtype)
    train, held_out = paragraphs(lambda text: tokenizer.encode(text).ids, flags.length)
    wrt = nnx.LoRAParam if flags.lora_rank else nnx.Param
    trainer = Trainer(
        model,
        optax.adamw(flags.rate or (1e-3 if flags.lora_rank else 5e-5)),
        wrt=wrt,
        loss_scale="dynamic" if flags.dtype == "float16" else None,
    )
    num_sub_batches = flags.num_sub_batches or optimizers.choose_num_sub_batches(
        make_step, trainer, train[: flags.rows], memory_limit=flags.memory_limit
    )
    print(f"sub-batches: {num_sub_batches}")
    train_step = make_step(num_sub_batches)
    changing = nnx.Any(wrt, nnx.Not(nnx.Param))  # Frozen weights need no saving.

    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(flags.checkpoints.absolute(), options=options) as checkpoints:
        if done := checkpoints.latest_step():
            like = ocp.args.StandardRestore(nnx.state(trainer, changing))
            nnx.update(trainer, checkpoints.restore(done, args=like))
        print(f"held-out loss at step {done or 0}: {held_out_loss(model, held_out):.3f}")
        for step in range((done or 0) + 1, flags.steps + 1):
            loss = train_step(trainer, np.random.default_rng(step).choice(train, flags.rows))
            optimizers.raise_if_stopped(trainer.window)
            norm = optimizers.metrics(trainer.optimizer)["clip/norm"]
            print(f"step {step}: loss {loss:.3f}, gradient norm {norm:.3f}")
            if step % 10 == 0 or step == flags.steps:
                checkpoints.save(step, args=ocp.args.StandardSave(nnx.state(trainer, changing)))
    print(f"held-out loss: {held_out_loss(model, held_out):.3f}")
    return trainer


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--checkpoints", type=pathlib.Path, required=True, help="the run's folder")
parser.add_argument("--lora-rank", type=int, default=0, help="0 trains all weights")
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
parser.add_argument("--rate", type=float, help="5e-5 by default, and 1e-3 with LoRA")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--rows", type=int, default=16, help="paragraphs in each step")
parser.add_argument("--length", type=int, default=64, help="the most tokens of a paragraph")
parser.add_argument("--num-sub-batches", type=int, help="by default, the fewest that fit")
parser.add_argument("--memory-limit", type=float, help="in bytes; by default, the device's")

if __name__ == "__main__":
    main(parser.parse_args())
