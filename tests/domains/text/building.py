"""Text tasks and their files, made in this process."""

import json

import numpy as np
import torch
from transformers import BertConfig, BertTokenizer

from launcher.job.tasks import build_task
from tests.composing import COMPOSER
from trainers.data.loader import Loader
from trainers.evaluation import Evaluator
from trainers.optim.precision import Precision
from trainers.world import World

CPU = World(torch.device("cpu"))
WORDS = [
    "good",
    "bad",
    "film",
    "very",
    "the",
    "cat",
    "Cat",
    "sat",
    "on",
    "mat",
    "who",
    "where",
    "?",
    ".",
    "##s",
]
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
_composer = COMPOSER


def compose(*overrides):
    return _composer.compose([str(override) for override in overrides])


def task_of(name, *overrides):
    few = [] if any(x.startswith("dataset=") for x in overrides) else ["dataset.num_samples=40"]
    torch.manual_seed(0)
    task = build_task(compose(f"task={name}", *few, *overrides), None)
    assert task.objective  # opens the data to score, as training does
    return task


def evaluator(task, batch_size=32):
    loader = Loader(CPU, task.collate, 0, batch_size, 1, 0)
    return Evaluator(task, loader, Precision("fp32", CPU.device))


def whole_batch(data, keys=None):
    return data.read_batch(np.arange(len(data)), keys)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def save_bert(folder, model_class, lower_case=True, **settings):
    """A folder such as the Hub serves."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    BertTokenizer(vocabulary, do_lower_case=lower_case).save_pretrained(folder)
    torch.manual_seed(1)
    model = model_class(BertConfig(vocab_size=len(pieces), **SMALL, **settings))
    model.save_pretrained(folder)
    return model


def write_squad(path, passages):
    """From each passage to its (question, answer or None)."""

    def entry(context, id, question, answer):
        answers = [{"text": answer, "answer_start": context.find(answer)}] if answer else []
        return {"id": id, "question": question, "answers": answers}

    paragraphs = [
        {"context": text, "qas": [entry(text, f"{p}-{q}", *qa) for q, qa in enumerate(qas)]}
        for p, (text, qas) in enumerate(passages.items())
    ]
    return write(path, json.dumps({"data": [{"title": "", "paragraphs": paragraphs}]}))
