import re
import shlex
from pathlib import Path

import pytest

from launcher.cli.parser import parse
from launcher.config.schema import SETTINGS
from launcher.inference.request import MODEL_GROUPS, accepted_keys
from launcher.sweeps.matrix import read_axes
from scripts import key_reference
from tests.composing import COMPOSER
from tests.tutorial import EXPECTED, follow_tutorial

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = [
    shlex.split(line, comments=True)
    for page in PAGES
    for line in re.findall(
        r"^launcher (?:-m |check |resume )?([a-z'-].*=.*)$", page.read_text(), re.M
    )
    if not line.startswith(("eval ", "predict ", "export ", "audit "))
    and "--config-dir" not in line
]
USES = [
    shlex.split(line, comments=True)
    for page in PAGES
    for line in re.findall(r"^launcher ((?:eval|predict|export|audit) .*)$", page.read_text(), re.M)
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_overrides_that_the_docs_show_compose(words):
    composer = COMPOSER
    axes = read_axes([word for word in words if "=" in word], composer.search_path.options)
    first = [a.at(a.choices_or_ends[0]) for a in axes]
    assert composer.compose(first, complete=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text()
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    sections = (
        "trainer|optimizer|scheduler|amp|dataset|loss|eval|checkpoint|log|sweep|cluster|task|model"
    )
    named = set(re.findall(rf"`((?:{sections})\.[a-z_.]*[a-z])[`=]", text)) - {
        "sweep.json",
        "model.safetensors",
        "model.pt",
        "model.onnx",
        *("model.mean", "model.std", "model.bgr"),  # of an ONNX file
    }
    assert {key for key in named if not any(known.startswith(key) for known in SETTINGS)} == set()


@pytest.mark.parametrize("words", USES, ids=" ".join)
def test_the_uses_of_a_run_that_the_docs_show_are_accepted(words):
    for override in parse(words).overrides:
        describes_file = Path(words[1]).suffix and override.startswith(
            (*MODEL_GROUPS, "experiment")
        )
        assert describes_file or override.split("=")[0] in accepted_keys(words[0])


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == key_reference.page(), "Run: make docs"


def test_the_tutorial_works_word_for_word(launcher, monkeypatch):
    monkeypatch.chdir(launcher.cwd)
    assert follow_tutorial(launcher) == EXPECTED
