"""Follows docs/tutorial.md in the working folder. As a script, it uses the installed command."""

import csv
import io
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from PIL import Image

PAGE = Path(__file__).resolve().parent.parent / "docs/tutorial.md"


def follow_tutorial(launcher):
    for brightness, name in ((60, "cat"), (180, "dog")):
        Path("photos", name).mkdir(parents=True)
        for number, noise in enumerate(np.random.default_rng(0).integers(60, size=(20, 40, 50, 3))):
            Image.fromarray(np.uint8(brightness + noise)).save(f"photos/{name}/{number}.jpg")
    Path("conf/experiment").mkdir(parents=True)
    offline, printed = PAGE.read_text().partition("## Go further")[0], io.StringIO()
    for language, block in re.findall(r"```(\w*)\n(.*?)```", offline, re.S):
        if language == "yaml":
            Path("conf/experiment/photos.yaml").write_text(block)
        elif language == "python":
            with redirect_stdout(printed):
                exec(block, {})
        for line in block.splitlines() if language == "sh" else []:
            launcher(*shlex.split(line)[1:])
    rows = csv.DictReader(Path("labels.csv").read_text().splitlines())
    return printed.getvalue(), [row["label"] for row in rows]


EXPECTED = "cat\n", ["cat"] * 20 + ["dog"] * 20

if __name__ == "__main__":
    command = Path(sys.executable).with_name("launcher")
    assert follow_tutorial(lambda *words: subprocess.run([command, *words], check=True)) == EXPECTED
