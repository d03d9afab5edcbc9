"""The linear forecasters of Zeng et al., "Are Transformers Effective for Time Series Forecasting?"

Both map (batch, lookback, columns) to (batch, horizon, columns). All columns share the weights.
"""

import torch
from torch import nn
from torch.nn import functional as F


class DLinear(nn.Module):
    """One layer for the moving average, and one for what remains."""

    def __init__(self, lookback: int, horizon: int, moving_average: int) -> None:
        super().__init__()
        self.trend, self.remainder = nn.Linear(lookback, horizon), nn.Linear(lookback, horizon)
        self._width = moving_average

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        series = past.mT
        padded = F.pad(series, (self._width // 2, (self._width - 1) // 2), mode="replicate")
        trend = F.avg_pool1d(padded, self._width, stride=1)
        return (self.trend(trend) + self.remainder(series - trend)).mT


class NLinear(nn.Module):
    """One layer on the differences from the last value, so a shift of level carries over."""

    def __init__(self, lookback: int, horizon: int) -> None:
        super().__init__()
        self.linear = nn.Linear(lookback, horizon)

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        last = past[:, -1:]
        return self.linear((past - last).mT).mT + last
