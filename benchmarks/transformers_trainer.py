"""`experiment=glue_mrpc` against transformers' own `Trainer` on the recipe's settings.

Both get the same first weights and the same samples in each step, since chance alone moves a run
by a point or two. Each is a whole process, from its imports to its saved model. Both score before
training, and score and save after each epoch. They run side by side with one thread each, so that a
noisy machine slows both alike. Download the model first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from launcher.config.compose import Composer
from launcher.config.tree import Tree
from launcher.runs.differences import global_batch
from trainers.duration import Duration


class Result(NamedTuple):
    accuracy: float
    wall: float
    cpu: float


def train_with_transformers(config: Tree) -> None:
    import transformers

    from trainers.data.loader import epoch_order
    from trainers.seeds import Purpose, derive, seed_globals

    name, folder = config["model"]["name"], Path(config["output_dir"])
    trainer, optimizer = config["trainer"], config["optimizer"]
    seed, batch = config["seed"], global_batch(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read(file: str) -> Any:
        lines = Path(config["dataset"]["path"], file).read_text("utf-8-sig").strip().split("\n")
        limit = {"truncation": True, "max_length": config["task"]["max_tokens"]}
        rows = (line.split("\t") for line in lines[1:])
        return [{**tokenizer(a, b, **limit), "label": int(label)} for label, _, _, a, b in rows]

    rows, epochs = read("train.tsv"), int(Duration.parse(trainer["duration"]).amount)
    # With equal lengths, the samples of a step stay in the random order that Trainer would have.
    grouped = config["task"]["group_by_length"]
    lengths = [len(row["input_ids"]) * grouped for row in rows]
    orders = [epoch_order(len(rows), batch, seed, e, lengths, grouped) for e in range(epochs)]
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        seed=seed,
        num_train_epochs=1,
        gradient_accumulation_steps=trainer["accumulate"],
        per_device_train_batch_size=trainer["batch_size"],
        per_device_eval_batch_size=trainer["batch_size"],
        max_grad_norm=trainer["clip_norm"],
        learning_rate=optimizer["lr"],
        weight_decay=optimizer["weight_decay"],
        label_smoothing_factor=config["task"]["label_smoothing"],
        lr_scheduler_type="linear",
        warmup_steps=float(Duration.parse(config["scheduler"]["warmup"]).amount) / 100,
        train_sampling_strategy="sequential",
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=len(orders[0]),
        save_steps=len(orders[0]),
        report_to="none",
        disable_tqdm=True,
    )
    keys = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    dropout = {key: rate for key in keys if (rate := config["model"]["dropout"]) is not None}
    seed_globals(derive(Purpose.WEIGHTS, seed)[0])
    theirs = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(name, **dropout),
        arguments,
        train_dataset=[rows[index] for order in orders for index in order.flat],
        eval_dataset=read("dev.tsv"),
        processing_class=tokenizer,
        compute_metrics=_accuracy,
    )
    theirs.train()
    theirs.save_model()
    scores = [line["eval_accuracy"] for line in theirs.state.log_history if "eval_accuracy" in line]
    (folder / "run.json").write_text(json.dumps({"metrics": {"val/accuracy": scores[-1]}}))


def _accuracy(output: Any) -> dict[str, float]:
    return {"accuracy": float((output.predictions.argmax(1) == output.label_ids).mean())}


def measure(command: list[str], folder: Path) -> Result:
    started, one_thread = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *command, f"output_dir={folder}"]
    process = subprocess.Popen(command, stdout=sys.stderr, env=one_thread)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{folder.name} failed.")
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    metrics = json.loads((folder / "run.json").read_text())["metrics"]
    result = Result(metrics["val/accuracy"], wall, cpu)
    print(
        f"{folder.name:<9} accuracy {result.accuracy:.4f}, {wall:.0f} s, {cpu:.0f} s of CPU",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", help="dataset.path=MRPC, and perhaps seed=N")
    parser.add_argument("--theirs", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    overrides = ["experiment=glue_mrpc", "amp=fp32", *args.overrides]
    config = Composer().compose(overrides)
    if args.theirs:
        train_with_transformers(config)
        return
    commands = (
        ["launcher", *overrides],
        ["benchmarks.transformers_trainer", "--theirs", *args.overrides],
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        ours, theirs = pool.map(
            measure, commands, (Path(folder, x) for x in ("launcher", "Trainer"))
        )
    print(
        f"launcher against Trainer: {100 * (ours.accuracy - theirs.accuracy):+.1f} points, "
        f"{ours.wall / theirs.wall:.2f}× the time, {ours.cpu / theirs.cpu:.2f}× the CPU time"
    )


if __name__ == "__main__":
    main()
