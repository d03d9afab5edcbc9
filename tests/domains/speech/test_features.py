import numpy as np
import pytest
import torch

from tests.domains.speech.corpus import build, build_on, chord, whole_batch, write_manifest
from trainers.data.loader import Loader
from trainers.domains.speech.features import LogMel
from trainers.seeds import derive
from trainers.world import World


def plain_log_mel(wave, about):
    """Frame by frame in float64, from nothing but what an export records."""
    hz, size, width = about["sample_hz"], about["n_fft"], about["win_length"]
    wave = np.pad(np.convolve(wave, [1, -about["preemphasis"]])[:-1], size // 2)
    window = np.pad(np.hanning(width), ((size - width) // 2, (size - width + 1) // 2))
    starts = range(0, len(wave) - size + 1, about["hop_length"])
    power = np.array([abs(np.fft.rfft(wave[i : i + size] * window)) ** 2 for i in starts])
    mels = np.linspace(0, 15 + 27 * np.log(hz / 2000) / np.log(6.4), about["n_mels"] + 2)
    edges = [200 * mel / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27) for mel in mels]
    bins, bands = np.arange(size // 2 + 1) * hz / size, []
    for low, peak, high in zip(edges, edges[1:], edges[2:], strict=False):
        shape = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clip(0)
        bands.append(np.log(power @ shape * 2 / (high - low) + 2**-24))
    return np.array([(band - band.mean()) / (band.std() + 1e-5) for band in bands]).T


@pytest.mark.parametrize("hz", [8000, 16000, 22050, 44100])
def test_features_match_a_plain_computation(hz):
    log_mel = LogMel(hz)
    wave = chord(0.317, hz) + np.random.default_rng(0).normal(0, 0.02, round(0.317 * hz))
    features = log_mel(wave.astype(np.float32))
    np.testing.assert_allclose(features, plain_log_mel(wave, log_mel.describe()), atol=1e-3)
    assert features.shape == (32, 64) == (log_mel.frames(len(wave)), 64)


@pytest.mark.parametrize("samples", [1, 100, 4000])
def test_silence_and_tiny_clips_have_finite_features(samples):
    features = LogMel(16000)(np.zeros(samples, np.float32))
    assert features.isfinite().all()
    assert features.abs().max() < 0.5


def test_the_rate_decides_what_is_heard(tmp_path):
    path = write_manifest(tmp_path / "m.json", ["a"])
    assert len(build_on(path).train_data[0]) == 8000
    assert len(build_on(path, "dataset.sample_hz=4000").train_data[0]) == 2000


@pytest.mark.parametrize(("kind", "other_axis"), [("freq", 0), ("time", 1)])
def test_spec_augment_draws_stripes_from_each_clips_own_key(kind, other_axis):
    def hidden(masks, width):
        settings = (
            f"dataset.augment.{kind}_masks={masks}",
            f"dataset.augment.{kind}_width={width}",
        )
        task, keys = build("dataset.num_samples=24", "dataset.holdout=0", *settings), derive(order)
        clean, masked = whole_batch(task), whole_batch(task, keys)["features"]
        alone = task.train_data.read_batch(order[5:6], keys[5:6])["features"][0]
        assert alone.equal(masked[5, : len(alone)])
        shares = []
        for before, after, frames in zip(clean["features"], masked, clean["frames"], strict=True):
            changed = (before != after)[:frames]
            assert changed.any(other_axis).equal(changed.all(other_axis))
            assert not after[:frames][changed].any()
            shares.append(changed.float().mean())
        return torch.tensor(shares)

    order = np.arange(24)
    assert 0.15 < hidden(1, 0.25).max() <= 0.25
    assert 0.1 < hidden(4, 0.1).max() <= 0.4


def test_training_batches_hold_clips_of_similar_length():
    task = build("dataset.num_samples=64", "dataset.holdout=0")
    loader = Loader(World.join("cpu", 1), task.collate, 0, 4, 1, 0)
    frames = torch.stack([batch["frames"] for (batch,) in loader.steps(task.train_data, 0, 16)])
    assert frames.double().std(dim=1).mean() < frames.double().std() / 4
