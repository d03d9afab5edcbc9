"""Blocks that run again in the backward pass keep less, and change no result."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

from tests.command import assert_same_run
from tests.project import layers
from tests.training.test_plain_pytorch import command
from trainers.activation_checkpointing import checkpoint_activations, checkpoint_repeated_blocks
from trainers.blocks import named_blocks, repeated_blocks
from trainers.errors import InputError
from trainers.task import Task

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x)).tanh() * random.random()


def trained(model, loss_of):
    """The state after two steps, and how many numbers the passes kept."""
    torch.manual_seed(1)
    random.seed(1)
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
    return dict(model.state_dict()), sum(x.numel() for x in kept)


def test_layers_of_every_kind_give_the_same_bits(launcher):
    base = command([name for name in layers.LAYERS if name != "reentrant"])
    run = launcher.train("trainer.activation_checkpointing=[model]", base=base)
    assert_same_run(run, launcher.train(base=base, into="plain"))


def test_random_numbers_of_torch_and_python_repeat_also_in_a_copy_of_the_model():
    model = nn.Sequential(Noisy(4, 4), Noisy(4, 4), Noisy(4, 4))
    plain = copy.deepcopy(model)
    checkpoint_repeated_blocks(model)

    def loss_of(model):
        return model(torch.ones(8, 4)).sum()

    state, size = trained(copy.deepcopy(model), loss_of)
    expected, plain_size = trained(plain, loss_of)
    assert_close(state, expected, rtol=0, atol=0)
    assert size < plain_size / 2


def test_a_key_value_cache_is_filled_once():
    plain = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2))
    model, tokens = copy.deepcopy(plain), torch.arange(9)[None]
    checkpoint_activations(model.transformer.h)

    def loss_of(model):
        return model(tokens, labels=tokens, use_cache=True).loss

    assert_close(trained(model, loss_of)[0], trained(plain, loss_of)[0], rtol=0, atol=0)


def test_blocks_are_the_outermost_modules_that_can_be_called():
    pairs = nn.ModuleList(nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)]) for _ in range(2))
    units = [[nn.TransformerEncoderLayer(2, 1, 2) for _ in range(2)] for _ in range(2)]
    stages = nn.Sequential(*(nn.Sequential(*each) for each in units))
    task = Task(nn.ModuleDict({"pairs": pairs, "stages": stages, "out": nn.Linear(1, 1)}), None)
    assert repeated_blocks(task) == [*pairs[0], *pairs[1], *units[0], *units[1]]
    assert named_blocks(task, "key", ["pairs.0", "stages.*"]) == [*pairs[0], *stages]
    with pytest.raises(InputError, match=r"key: '\*\.bias' matches only parameters"):
        named_blocks(task, "key", ["*.bias"])
