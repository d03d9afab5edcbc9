"""The data and the commands from which release 369f5bd wrote the folder `format-2`."""

import json
import shutil
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

SHORT = "trainer.duration=6steps trainer.batch_size=4 trainer.device=cpu eval.every=3 log.every=1"
SHORT += " tracker=none checkpoint.keep=1"
NETWORK = "dataset.image_size=8 model.widths=[4] model.embedding_size=8"
FOLDER = f"{NETWORK} dataset=image_folder dataset.path=data/people dataset.channels=1"
BERT = "model.config=data/bert model.tokenizer=data/bert dataset=text"
#: Each of these was paused at step 3. `expected.json` has the numbers of its unbroken run.
RUNS = {
    "glyphs": f"{NETWORK} dataset.num_classes=41 dataset.samples_per_class=4",
    "c_backend": f"{NETWORK} dataset.num_classes=41 dataset.samples_per_class=4 head.backend=c",
    "recognition": f"{FOLDER} dataset.holdout=0.25",
    "classification": f"task=classification {FOLDER} trainer.ema=0.5",
    "fine_tuned": f"task=classification {FOLDER} optimizer=adam weights=start.safetensors",
    "text": f"task=text_classification {BERT} dataset.path=data/texts.csv",
    "speech": "task=speech model.widths=[8,8] model.kernels=[3,3] dataset=manifest "
    "dataset.path=data/clips.json dataset.sample_hz=8000 dataset.holdout=0.3",
    "series": "task=forecasting dataset=timeseries dataset.path=data/load.csv dataset.lookback=8 "
    "dataset.horizon=2",
    "own": "-cd conf task=own trainer.ema=0.5 +model.note=${oc.env:NOTE}",
}
#: The jobs of the grid were paused at step 3. The search has one finished trial.
SWEEPS = {
    "grid": f"-m task=classification {FOLDER} seed=0,1",
    "search": "-m -cd conf task=own optimizer.lr=interval(0.01,0.1) sweep.trials=1",
}
#: Where the runs were written. Their configs have this path.
ORIGIN = "/tmp/project"
ENVIRONMENT = {"NOTE": "first try"}


def write_data(folder):
    folder.mkdir(exist_ok=True)
    _write_people(folder / "people")
    _write_clips(folder)
    bert = Path(__file__).parents[1] / "format-1/text_classification"
    shutil.copytree(
        bert, folder / "bert", ignore=shutil.ignore_patterns("*.safetensors", "run.json")
    )
    words = ("good", "poor")
    rows = [
        f"{words[i % 2]} item {i},{i % 2},{'test' if i % 5 == 0 else 'train'}" for i in range(40)
    ]
    (folder / "texts.csv").write_text("\n".join(["text,label,split", *rows]) + "\n")
    hours = [f"{i + 1},2025-01-{1 + i // 24:02} {i % 24:02}:00,{i * 7 % 11}" for i in range(120)]
    (folder / "load.csv").write_text("\n".join(["id,date,load", *hours]) + "\n")
    np.save(folder / "rows.npy", np.arange(128, dtype=np.float32).reshape(32, 4) * 37 % 17 / 17)


def _write_people(folder):
    places = np.arange(64).reshape(8, 8)
    for person in range(12):
        (folder / f"person{person}").mkdir(parents=True)
        for shot in range(5):
            pixels = (places * (person + 3) ** 2 % 200 + (places + shot) ** 2 % 53).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"person{person}" / f"{shot}.pgm")


def _write_clips(folder):
    lines = []
    for number in range(16):
        samples = np.arange(2400) ** 2 * (number + 3) % 4001 - 2000
        soundfile.write(folder / f"{number}.wav", samples.astype(np.int16), 8000)
        speaker, text = ("ann", "ANN", "bob", "eve")[number % 4], ("ab", "ba", "b")[number % 3]
        clip = {"audio_filepath": f"{number}.wav", "duration": 0.3, "text": text}
        lines.append(json.dumps(clip | {"speaker": speaker}) + "\n")
    (folder / "clips.json").write_text("".join(lines))
