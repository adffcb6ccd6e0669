import json
import pathlib
import runpy
import types

import flax
import jax
import numpy as np
import optax
import pytest
from helpers import distance

from paxclip import optimizers

FOLDER = pathlib.Path(__file__).parents[1] / "examples"
LONG = ("finetune_gpt2", "gpt2", "mixture_of_experts", "two_towers")
EXAMPLES = [path for path in sorted(FOLDER.glob("*.py")) if path.stem not in LONG]
HAS_OLD_FLAX = flax.__version__.startswith("0.8.")
in_core_environment = pytest.mark.skipif(HAS_OLD_FLAX, reason="The core environment runs this.")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_trains_and_logs_norms(path, capsys):
    runpy.run_path(str(path))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 15
    assert float(lines[-1][1]) < float(lines[0][1]) / 2
    assert all(float(line[3]) > 0 for line in lines)


def loaded(name):
    return types.SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


@pytest.mark.slow
@in_core_environment
def test_the_mixture_of_experts_learns():
    assert loaded("mixture_of_experts").main(steps=10) < 4  # Guessing gives 5.5.


@pytest.mark.slow
@in_core_environment
def test_the_two_towers_learn_from_the_whole_batch():
    example = loaded("two_towers")
    pairs, held_out = example.documented_functions()
    first, later = (
        example.train(pairs, steps=n, seed=0, exact=True, sub_batch_size=8)[0] for n in (1, 20)
    )
    assert example.retrieval(later, held_out)[1] > 1.2 * example.retrieval(first, held_out)[1]
    options = {"params": later, "batch": pairs[:32], "num_sub_batches": 4}
    assert optimizers.check_accumulation(example.loss_fn, **options).matches
    inexact = optimizers.check_accumulation(example.loss_fn, exact=False, **options)
    assert inexact.cause == "mixed examples"


@pytest.fixture
def finetune(monkeypatch, tmp_path):
    """Runs the example on a tiny GPT-2 that is saved as the hub saves one."""
    import safetensors.numpy
    import tokenizers
    from flax import nnx

    monkeypatch.syspath_prepend(FOLDER)
    example = loaded("finetune_gpt2")
    config = {"vocab_size": 256, "n_positions": 24, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config |= {"layer_norm_epsilon": 1e-5, "resid_pdrop": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    variables = example.gpt2.pretrained(example.gpt2.GPT2(config, rngs=nnx.Rngs(1)))
    weights = {f"transformer.{name}": np.array(each[...]) for name, each in variables.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([""], vocab_size=256)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def run(folder, steps, *flags):
        flags += (f"--model={tmp_path}", f"--checkpoints={tmp_path / folder}", f"--steps={steps}")
        return example.main(example.parser.parse_args([*flags, "--length=24", "--rate=0.02"]))

    return types.SimpleNamespace(run=run, example=example, weights=weights)


@pytest.mark.sample("lora")
@pytest.mark.slow
@in_core_environment
@pytest.mark.parametrize("flags", [(), ("--lora-rank=2", "--dtype=float16")], ids=["full", "lora"])
def test_fine_tuning_learns_and_resumes_exactly(finetune, flags, capsys):
    straight = finetune.run("straight", 12, "--num-sub-batches=4", *flags)
    lines = capsys.readouterr().out.splitlines()[1:]
    assert float(lines[-1].split()[-1]) < float(lines[0].split()[-1]) - 0.2
    finetune.run("resumed", 5, "--num-sub-batches=4", *flags)
    resumed = finetune.run("resumed", 12, "--num-sub-batches=4", *flags)
    assert capsys.readouterr().out.count("gradient norm") == 12
    for ours, theirs in zip(*(jax.tree.leaves(each) for each in (straight, resumed)), strict=True):
        assert (ours == theirs).all()
    kept = [
        np.array_equal(each[...], finetune.weights[f"transformer.{name}"])
        for name, each in finetune.example.gpt2.pretrained(resumed.model).items()
    ]
    assert set(kept) == {bool(flags)}


@pytest.mark.slow
@in_core_environment
def test_fine_tuning_takes_as_many_sub_batches_as_its_memory_calls_for(finetune, capsys):
    finetune.run("chosen", 1, "--rows=32", "--memory-limit=3e6")
    assert capsys.readouterr().out.startswith("sub-batches: 2\n")


@pytest.mark.slow
@in_core_environment
def test_a_fine_tuning_step_with_dropout_is_the_big_batch_s(finetune, tmp_path):
    from flax import nnx

    example = finetune.example
    ours, theirs = (example.gpt2.load(tmp_path)[0] for _ in range(2))
    rows = example.paragraphs(str.encode, 24)[0][:16]
    trainer = example.Trainer(ours, optax.sgd(1.0), wrt=nnx.Param)
    example.make_step(4)(trainer, rows)
    grads = nnx.jit(nnx.grad(example.loss_fn))(theirs, rows)
    step = jax.tree.map(np.subtract, *(nnx.state(each, nnx.Param) for each in (theirs, ours)))
    assert distance(step, optax.clip_by_global_norm(1.0).update(grads, ())[0]) < 1e-5
