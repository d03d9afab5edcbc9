"""fp16 loss scaling."""

from dataclasses import dataclass


@dataclass
class LossScale:
    """Grows after a run of finite steps, and backs off after a run of overflows."""

    init_scale: float
    max_scale: float
    dynamic: bool
    growth_interval: int
    growth_factor: float
    backoff_interval: int
    backoff_factor: float

    def __post_init__(self) -> None:
        self.value = self.init_scale
        self._floor = min(1.0, self.init_scale)
        self._finite_steps = self._overflows = 0

    @property
    def can_fall(self) -> bool:
        return self.dynamic and self.value > self._floor

    def update(self, finite: bool) -> None:
        if not self.dynamic:
            return
        self._finite_steps = self._finite_steps + 1 if finite else 0
        self._overflows = 0 if finite else self._overflows + 1
        if self._finite_steps >= self.growth_interval:
            self.value, self._finite_steps = min(self.value * self.growth_factor, self.max_scale), 0
        elif self._overflows >= self.backoff_interval:
            self.value, self._overflows = max(self.value * self.backoff_factor, self._floor), 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "finite": self._finite_steps, "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, float]) -> None:
        # A fork may fix the scale, or lower its cap.
        if self.dynamic:
            self.value = min(state["value"], self.max_scale)
            self._finite_steps, self._overflows = int(state["finite"]), int(state["overflows"])
