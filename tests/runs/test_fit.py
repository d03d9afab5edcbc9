"""The one check that saved state fits a module."""

import pytest
import torch
from torch import nn

from trainers.errors import InputError
from trainers.module_state import load_state


def test_what_fits_is_loaded_and_the_rest_is_reported():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    before = {name: x.clone() for name, x in model.state_dict().items()}
    saved = {"0.weight": torch.ones(3, 2), "0.bias": torch.ones(3), "1.weight": torch.ones(2, 3)}
    fit = load_state(model, saved | {"2.bias": torch.ones(1)}, skip=lambda name: name == "0.bias")
    assert (fit.missing, fit.unexpected) == (["1.bias"], ["2.bias"])
    assert fit.misshapen == {"1.weight": ((2, 3), (1, 3))}
    torch.testing.assert_close(dict(model.state_dict()), before | {"0.weight": torch.ones(3, 2)})
    assert not model[0]._load_state_dict_pre_hooks


def test_buffers_take_another_shape_only_on_request():
    model = nn.Module()
    model.register_buffer("queue", torch.zeros(0))
    model.register_buffer("table", None)
    saved = {"queue": torch.ones(3), "table": torch.arange(2)}
    assert list(load_state(model, saved).misshapen) == ["queue"]
    assert load_state(model, saved, resize_buffers=True).problem is None
    torch.testing.assert_close(dict(model.state_dict()), saved)


@pytest.mark.filterwarnings("ignore")
def test_lazy_scripted_and_tied_layers_fit():
    model = nn.Sequential(nn.LazyLinear(2), torch.jit.script(nn.Linear(2, 2)), nn.Linear(2, 2))
    model.append(model[2])
    saved = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 2), nn.Linear(2, 2)).state_dict()
    assert load_state(model, saved).problem is None
    torch.testing.assert_close({name: model.state_dict()[name] for name in saved}, dict(saved))


def test_a_hook_that_fails_is_bad_input():
    model = nn.Linear(1, 1)
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("gain"))
    with pytest.raises(InputError, match="KeyError: 'gain'"):
        load_state(model, {})
