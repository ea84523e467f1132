import re
import shlex

import pytest

from scripts.flag_reference import reference
from tests.support import ROOT
from trainer.cli import commands
from trainer.cli.main import load_command, parse

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def test_the_flag_reference_is_current():
    assert (ROOT / "docs" / "flags.md").read_text() == reference(), "run `make docs`"


def test_every_command_in_the_docs_and_presets_parses():
    texts = [
        path.read_text().replace("\\\n", " ")
        for path in [*PAGES, *(ROOT / "configs").glob("*.cfg")]
    ]
    lines = [
        line
        for text in texts
        for line in re.findall(r"(?m)^(?:\$ |# +)?python -m trainer (.*)", text)
    ]
    assert len(lines) > 40
    for line in lines:
        argv = shlex.split(re.split(r" [>|&]", line.replace("$FLAGS", ""))[0], comments=True)
        name = argv.pop(0) if argv[0] in commands.NAMES else "train"
        parse(name, load_command(name), argv)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere_and_the_index_lists_it(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", prose):
        assert anchor in anchors(page.parent / (target or page.name)), f"{target}#{anchor}"
    assert page.name == "README.md" or page.name in (ROOT / "README.md").read_text()
