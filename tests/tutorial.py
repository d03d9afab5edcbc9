"""Follows docs/tutorial.md in the working folder. As a script, it uses the installed command."""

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
#: The first photo that the audit shows, and what the Python example prints.
EXPECTED = "bob/11.jpg", "True\nFalse\n"
#: These put a tiny network in place of the recipe's, which would be downloaded.
OFFLINE = (
    "model=convnet",
    "trainer.freeze=[]",
    "dataset.image_size=32",
    "trainer.duration=8epochs",
)


def blocks():
    """The language and the text of each block of code, without those that go further."""
    return re.findall(r"```(\w*)\n(.*?)```", PAGE.read_text().partition("## Go further")[0], re.S)


def printed_by(code):
    with redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


def write_photos():
    draw = np.random.default_rng(0)
    for name in ("alice", "bob", *(f"person{number}" for number in range(18))):
        Path("photos", name).mkdir(parents=True)
        look = draw.integers(200, size=(5, 4, 3))
        for number in range(1, 12 if name == "alice" else 11):
            photo = Image.fromarray(np.uint8(look + draw.integers(56, size=look.shape)))
            photo.resize((40, 50)).save(f"photos/{name}/{number}.jpg")
    Path("photos/alice/11.jpg").rename("photos/bob/11.jpg")


def follow_tutorial(launcher):
    write_photos()
    Path("conf/experiment").mkdir(parents=True)
    printed = ""
    for language, block in blocks():
        if language == "yaml":
            Path("conf/experiment/photos.yaml").write_text(block)
        elif language == "python":
            printed += printed_by(block)
        for command, *words in map(shlex.split, block.splitlines() if language == "sh" else []):
            if command == "launcher":
                launcher(*words, *(OFFLINE if "experiment=photos" in words else ()))
            else:
                subprocess.run([command, *words], check=True)
    return re.search(r"\w+/\d+\.jpg", Path("audit.html").read_text())[0], printed


if __name__ == "__main__":
    command = Path(sys.executable).with_name("launcher")
    assert follow_tutorial(lambda *words: subprocess.run([command, *words], check=True)) == EXPECTED
