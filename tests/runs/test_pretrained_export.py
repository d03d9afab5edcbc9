"""`launcher export RUN --out FOLDER`, read back by Hugging Face's own libraries."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from launcher import load_model
from tests.lora import lora_project

BERT = Path(__file__).parents[1] / "format-1" / "text_classification"
SHORT = ("trainer.duration=2steps", "log.every=1", "scheduler=constant", "scheduler.warmup=0")
WITH_NORMS = """
import lora

def model(**settings):
    built = lora.with_lora(**settings)
    built.base_model.model.transformer.ln_f.requires_grad_(True)
    return built
"""


def assert_same_logits(exported, run, folder):
    tokens = AutoTokenizer.from_pretrained(folder)("May 5, 1984 =", return_tensors="pt")
    with torch.no_grad():
        torch.testing.assert_close(
            exported.eval()(**tokens).logits, load_model(run.dir)(**tokens).logits
        )


def test_an_adapter_is_exported_alone_and_may_be_exported_again(launcher):
    run = launcher.train(*SHORT, base=lora_project(launcher.cwd))
    out = launcher.cwd / "gpt2.5-lora"
    launcher("export", "run", "--out", out)
    launcher("export", "run", "--out", out)
    assert not (out / "model.safetensors").exists()
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out), run, out)

    (out / "notes.txt").write_text("mine")
    assert "is not empty" in launcher.refused("export", "run", "--out", out)
    assert "run's own files" in launcher.refused("export", "run", "--out", "run/checkpoints")

    for event in (event for event in run.events if "train/loss" in event):
        answer = len(" 1984-03-05")  # the tiny tokenizer has a token for each character
        assert event["tokens_per_second"] == pytest.approx(answer * event["samples_per_second"])


def test_an_adapter_is_merged_if_the_model_under_it_was_trained_too(launcher):
    base = lora_project(launcher.cwd)
    (launcher.cwd / "norms.py").write_text(WITH_NORMS)
    run = launcher.train(*SHORT, "model._target_=norms.model", base=base)
    assert "ln_f.weight" in launcher("export", "run", "--out", "out").err
    out = launcher.cwd / "out"
    assert not (out / "adapter_config.json").exists()
    assert_same_logits(AutoModelForCausalLM.from_pretrained(out), run, out)


def test_a_text_run_of_an_older_format_is_exported_with_its_labels(launcher):
    shutil.copytree(BERT, launcher.cwd / "run")
    launcher("export", "run", "--out", "out/")
    exported, original = (
        AutoModelForSequenceClassification.from_pretrained(path)
        for path in (launcher.cwd / "out", BERT)
    )
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert exported.config.id2label == original.config.id2label


def test_another_model_is_refused_and_logs_no_tokens(launcher):
    run = launcher.train()
    assert not any("tokens_per_second" in event for event in run.events)
    assert "ConvNet has none" in launcher.refused("export", "run", "--out", "out")
    assert "or a folder" in launcher.refused("export", "run", "--out", "model.pt")
    assert not (launcher.cwd / "out").exists()
