"""The learning rate's schedule. MMEngine's own schedulers work too."""

from typing import Any

from mmengine.optim import BaseOptimWrapper
from mmengine.optim.scheduler import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS


@PARAM_SCHEDULERS.register_module()
class WarmupLinearLR(_ParamScheduler):
    """Multiplies each group's own rate by a ramp up from 0, and by a line down to `end_factor`.

    warmup: the ramp's share of the schedule.
    begin, end: where the schedule applies; by default, to the whole run.
    by_epoch: whether it goes by epochs or by optimizer steps.
    """

    def __init__(
        self,
        optimizer: BaseOptimWrapper,
        warmup: float,
        end: int,
        end_factor: float = 0.01,
        begin: int = 0,
        by_epoch: bool = True,
    ) -> None:
        self.warmup, self.end_factor = warmup, end_factor
        super().__init__(optimizer, "lr", begin=begin, end=end, by_epoch=by_epoch)

    def _get_value(self) -> list[float]:
        position, length = self._global_step - self.begin, self.end - self.begin
        ramp = min(1, (position + 1) / max(1, self.warmup * length))
        return [rate * ramp * (1 - (1 - self.end_factor) * position / length) for rate in self.base_values]

    def state_dict(self) -> dict[str, Any]:
        """Only the position, so that a resumed run may be made longer."""
        return {"_global_step": self._global_step}
