"""Norms, clippers, guards and accumulation, as optax transformations."""

import sys
from typing import TYPE_CHECKING, Any

from paxclip.optimizers._api.accumulate import accumulate, has_stepped, metrics
from paxclip.optimizers._api.check import AccumulationCheck, check_accumulation
from paxclip.optimizers._api.choosing import choose_num_sub_batches
from paxclip.optimizers._api.frameworks.holders import apply_gradients, flush, update_train_state
from paxclip.optimizers._api.grad_fn import WindowResult
from paxclip.optimizers._api.losses import Loss
from paxclip.optimizers._api.row_wise import row_wise
from paxclip.optimizers._api.sub_batched import explain, sub_batched
from paxclip.optimizers._api.value_and_grad import accumulate_value_and_grad
from paxclip.optimizers._base import stages as _stages
from paxclip.optimizers._clip.autoclip import autoclip
from paxclip.optimizers._clip.groups import ClipGroup, clip_by_group
from paxclip.optimizers._clip.whole import (
    clip_by_global_norm,
    clip_by_rule,
    clip_by_tensor_norm,
    measure_global_norm,
)
from paxclip.optimizers._clip.zclip import zclip
from paxclip.optimizers._guards.culprit import Anomaly, last_anomaly, name_culprit
from paxclip.optimizers._guards.noise import noise_scale
from paxclip.optimizers._guards.protocol import Cause, Guard, Sample
from paxclip.optimizers._guards.spikes import skip_spikes
from paxclip.optimizers._guards.stop import DeadRunError, raise_if_stopped, stop_after
from paxclip.optimizers._norms.measuring import global_norm
from paxclip.optimizers._split.report import Crossing, Explanation, Tiles

if TYPE_CHECKING:
    from paxclip.optimizers._pax.static_accumulator import (
        ShardedStaticAccumulator as ShardedStaticAccumulator,
    )

# ShardedStaticAccumulator is left out so that `import *` needs no Praxis.
__all__ = [
    "AccumulationCheck",
    "Anomaly",
    "Cause",
    "ClipGroup",
    "Crossing",
    "DeadRunError",
    "Explanation",
    "Guard",
    "Loss",
    "Sample",
    "Tiles",
    "WindowResult",
    "accumulate",
    "accumulate_value_and_grad",
    "apply_gradients",
    "autoclip",
    "check_accumulation",
    "choose_num_sub_batches",
    "clip_by_global_norm",
    "clip_by_group",
    "clip_by_rule",
    "clip_by_tensor_norm",
    "explain",
    "flush",
    "global_norm",
    "has_stepped",
    "last_anomaly",
    "measure_global_norm",
    "metrics",
    "name_culprit",
    "noise_scale",
    "raise_if_stopped",
    "row_wise",
    "skip_spikes",
    "stop_after",
    "sub_batched",
    "update_train_state",
    "zclip",
]

# A pickled state or result names the modules of its classes, so none of those classes may move
# without a line here. These are the modules of the first release.
sys.modules[f"{__name__}._accumulate"] = sys.modules[accumulate.__module__]
sys.modules[f"{__name__}._in_step"] = sys.modules[__name__]
sys.modules[f"{__name__}._state"] = _stages


def __getattr__(name: str) -> Any:
    if name != "ShardedStaticAccumulator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from paxclip._requirements import require_pax

    require_pax()
    from paxclip.optimizers._pax.static_accumulator import ShardedStaticAccumulator

    return ShardedStaticAccumulator
