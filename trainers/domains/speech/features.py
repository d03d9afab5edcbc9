"""Log-mel features, and SpecAugment. The loader computes both, out of autocast's reach."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainers.data.protocols import Indices
from trainers.seeds import Keys, Purpose, derive, signed_uniform

Wave = NDArray[np.float32]

BANDS = 64
_PREEMPHASIS = 0.97
_LOG_FLOOR = 2**-24
_STD_FLOOR = 1e-5


class LogMel:
    """Log-mel features over 20 ms, every 10 ms. Each band is standardised over its own clip."""

    def __init__(self, sample_hz: int) -> None:
        self.sample_hz, self._hop, self._width = sample_hz, sample_hz // 100, sample_hz // 50
        self._fft = max(512, 1 << (self._width - 1).bit_length())
        self._window = torch.hann_window(self._width, periodic=False)

    def __call__(self, wave: Wave) -> torch.Tensor:
        """Return features of the shape (frames, bands)."""
        signal = torch.from_numpy(np.append(wave[:1], wave[1:] - _PREEMPHASIS * wave[:-1]))
        spectrum = torch.stft(
            signal,
            self._fft,
            self._hop,
            self._width,
            self._window,
            pad_mode="constant",
            return_complex=True,
        ).T
        power = spectrum.real.square() + spectrum.imag.square()
        logs = (power @ self._filters + _LOG_FLOOR).log()
        centred = logs - logs.mean(dim=0)
        return centred / (centred.square().mean(dim=0).sqrt() + _STD_FLOOR)

    def frames(self, samples: Indices) -> Indices:
        return samples // self._hop + 1

    def describe(self) -> dict[str, Any]:
        return {
            "sample_hz": self.sample_hz,
            "preemphasis": _PREEMPHASIS,
            "window": "symmetric hann",
            "win_length": self._width,
            "hop_length": self._hop,
            "n_fft": self._fft,
            "center": True,
            "pad_mode": "constant",
            "power": 2,
            "n_mels": BANDS,
            "mel_scale": "slaney",
            "mel_norm": "slaney",
            "log": f"ln(x + {_LOG_FLOOR})",
            "normalise": f"(x - mean) / (population std + {_STD_FLOOR}), per band of each clip",
        }

    @cached_property
    def _filters(self) -> torch.Tensor:
        """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mel)."""
        growth = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(self.sample_hz / 2000) / growth, BANDS + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))
        bins = np.fft.rfftfreq(self._fft, 1 / self.sample_hz)
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        triangles = [np.interp(bins, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in corners]
        return torch.from_numpy(np.stack(triangles, axis=1)).float()


@dataclass(frozen=True)
class SpecAugment:
    """Masks stripes of bands and of frames (Park et al., 2019). Widths are shares of an axis."""

    freq_masks: int
    freq_width: float
    time_masks: int
    time_width: float

    def __call__(self, features: torch.Tensor, frames: torch.Tensor, keys: Keys) -> torch.Tensor:
        """Set stripes to 0, the mean. A clip's stripes depend on its key and length alone."""
        by_band, by_time = derive(Purpose.MASKS, keys, 0), derive(Purpose.MASKS, keys, 1)
        every_band = torch.full_like(frames, BANDS)
        bands = _stripes(by_band, self.freq_masks, self.freq_width, every_band, BANDS)
        times = _stripes(by_time, self.time_masks, self.time_width, frames, features.shape[1])
        return features.masked_fill(bands[:, None, :] | times[:, :, None], 0)


def _stripes(keys: Keys, count: int, share: float, sizes: torch.Tensor, span: int) -> torch.Tensor:
    """Return which of `span` places are masked for each key. Stripes lie within `sizes`."""
    draws = (signed_uniform(keys, 2 * count)[..., None] + 1) / 2
    sizes = sizes[:, None, None]
    widths = (draws[:, :count] * ((share * sizes).floor() + 1)).floor()
    starts = (draws[:, count:] * (sizes - widths + 1)).floor()
    places = torch.arange(span)
    return ((starts <= places) & (places < starts + widths)).any(dim=1)
