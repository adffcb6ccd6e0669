import pathlib
import runpy
import types

import flax
import pytest

from paxclip import optimizers

FOLDER = pathlib.Path(__file__).parents[1] / "examples"
LONG = ("mixture_of_experts", "two_towers")
EXAMPLES = [path for path in sorted(FOLDER.glob("*.py")) if path.stem not in LONG]
HAS_OLD_FLAX = flax.__version__.startswith("0.8.")
in_core_environment = pytest.mark.skipif(HAS_OLD_FLAX, reason="The core environment runs this.")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_trains_and_logs_norms(path, capsys):
    if path.stem == "flax_nnx" and HAS_OLD_FLAX:
        pytest.skip("The Flax that Pax pins has no NNX. The core environment runs this.")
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
        example.train(pairs, steps=n, seed=0, whole_batch=True, sub_batch_size=8)[0]
        for n in (1, 20)
    )
    assert example.retrieval(later, held_out)[1] > 1.2 * example.retrieval(first, held_out)[1]
    options = {"params": later, "batch": pairs[:32], "num_sub_batches": 4}
    assert optimizers.check_accumulation(
        example.parts_fn, combine=example.combine, **options
    ).matches
    assert optimizers.check_accumulation(example.loss_fn, **options).cause == "mixed examples"
