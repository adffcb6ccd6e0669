"""The part of the zoo that guards each kind of fault. `make zoo` runs all of it."""

import pytest
import zoo

pytestmark = pytest.mark.slow


@pytest.mark.sample("GLaM", "SmallMlp", "FP8")
@pytest.mark.parametrize(
    ("name", "modes"),
    [
        ("GLaM64B64EProxy", ["whole_windows", "across_steps"]),
        ("ResNet50Pjit", zoo.MODES),
        ("SmallMlp", zoo.MODES),
        ("BiTemperedLoss with a schedule", ["in_step", "across_steps"]),
        ("FP8", ["whole_windows"]),
    ],
)
def test_it_matches_or_is_refused(name, modes):
    assert list(zoo.faults(zoo.ZOO[name], zoo.run(zoo.ZOO[name], modes))) == []
