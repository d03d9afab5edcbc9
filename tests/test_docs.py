import re
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from launcher import use
from launcher.config.compose import Composer
from launcher.config.schema import KEYS
from launcher.sweeps.axes import Span, read_axes
from scripts import key_reference
from tests.tutorial import EXPECTED, follow_tutorial

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = [
    shlex.split(line, comments=True)
    for page in PAGES
    for line in re.findall(
        r"^launcher (?:-m |check |resume )?([a-z'-].*=.*)$", page.read_text(), re.M
    )
    if not line.startswith(("eval ", "predict ", "export ")) and "--config-dir" not in line
]
USES = [
    shlex.split(line, comments=True)
    for page in PAGES
    for line in re.findall(r"^launcher ((?:eval|predict|export) .*)$", page.read_text(), re.M)
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_overrides_that_the_docs_show_compose(words):
    composer = Composer.create()
    axes = read_axes([word for word in words if "=" in word], composer.library)
    first = [a.at(a.values.low if isinstance(a.values, Span) else a.values[0]) for a in axes]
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
    }
    assert {key for key in named if not any(known.startswith(key) for known in KEYS)} == set()


@pytest.mark.parametrize("words", USES, ids=" ".join)
def test_the_uses_of_a_run_that_the_docs_show_are_accepted(words):
    command, *arguments = words
    args = use._parse(command, arguments)
    assert command == "eval" or args.out.suffix in use._SUFFIXES[command]
    for override in args.overrides:
        assert any(fnmatchcase(override.split("=")[0], key) for key in use._OPEN_KEYS[command])


def test_the_key_reference_is_current():
    assert (ROOT / "docs/keys.md").read_text() == key_reference.page(), "Run: make docs"


def test_the_tutorial_works_word_for_word(launcher, monkeypatch):
    monkeypatch.chdir(launcher.cwd)
    assert follow_tutorial(launcher) == EXPECTED
