import re
import shlex
from pathlib import Path

import pytest

from launcher.config.compose import Composer
from launcher.config.schema import KEYS
from launcher.sweeps.axes import Span, read_axes

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = [
    shlex.split(line, comments=True)
    for page in PAGES
    for line in re.findall(
        r"^launcher (?:-m |check |resume )?([a-z'-].*=.*)$", page.read_text(), re.M
    )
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
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    sections = "trainer|optimizer|scheduler|amp|dataset|loss|eval|checkpoint|log|sweep|cluster"
    named = set(re.findall(rf"`((?:{sections})\.[a-z_.]*[a-z])[`=]", text)) - {"sweep.json"}
    assert {key for key in named if not any(known.startswith(key) for known in KEYS)} == set()
