"""The gradients of Praxis's repeated layers are added to the window's sum in place."""

import pytest
from stacks import watched
from training import accumulating, optimizer, tokens, traced_warnings, transformer


@pytest.mark.sample("whole_windows")
@pytest.mark.parametrize("mode", ["whole_windows", "in_step"])
def test_each_variable_of_a_transformer_s_layers_is(mode):
    with watched() as found:
        traced_warnings(accumulating(mode, 2, optimizer()), transformer(), tokens(4))
    assert list(found.values()) == [(0,)] * 17
