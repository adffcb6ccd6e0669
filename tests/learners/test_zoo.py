"""The part of the zoo that guards each kind of fault. `make zoo` runs all of it."""

import pytest
import zoo
from helpers import close, flat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "GLaM without experts or clip",
        "ResNet50Pjit",
        "SmallMlp",
    ],
)
def test_it_matches_or_warns(name):
    results = zoo.run(zoo.ZOO[name], zoo.MODES)
    assert list(zoo.faults(zoo.ZOO[name], results)) == []
    if name != "ResNet50Pjit":
        assert max(results[mode].distance for mode in zoo.MODES) < zoo.TOLERANCE


def test_a_schedule_inside_the_model_counts_optimizer_steps():
    entry = zoo.ZOO["BiTemperedLoss with a schedule"]
    results = zoo.run(entry, zoo.MODES)
    assert list(zoo.faults(entry, results)) == []
    for mode in zoo.MODES:
        close(results[mode].state, results["big batch"])
    assert flat(results["big batch"])[0] == 2
