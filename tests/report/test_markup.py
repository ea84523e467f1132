import json
import re

import jinja2
import pytest

from tests.report.made import ODD, write_run
from trainer.report import markup, page


def test_text_is_escaped_once_however_deep_its_template():
    part = markup.render("apology.html", source="a<b", error="'&'")
    assert part == '<p class="note">a&lt;b cannot be shown: &#39;&amp;&#39;</p>'
    whole = markup.document("x</title>", [part], [])
    assert str(part) in whole and "<title>x&lt;/title&gt;</title>" in whole


def test_a_value_that_a_template_is_not_given_is_an_error():
    with pytest.raises(jinja2.UndefinedError, match="error"):
        markup.render("apology.html", source="a")


def test_no_text_of_a_user_s_becomes_markup_or_ends_a_script(tmp_path):
    text = page.write(write_run(tmp_path)).read_text("utf-8")
    assert "<b class=odd" not in text and "<!--" not in text
    held = re.findall(r'class="slices" type="application/json">(.*?)</script>', text)
    assert [
        ODD in json.loads(each)["names"][0][0] + json.loads(each)["names"][1][0] for each in held
    ] == [True] * 3


def test_a_key_that_only_a_template_reads_costs_only_its_part(tmp_path, capsys):
    audit = write_run(tmp_path) / "audit.json"
    audit.write_text(audit.read_text().replace('"remedy"', '"other"'))
    text = page.write(tmp_path).read_text("utf-8")
    assert "audit.json cannot be shown" in text and 'class="line"' in text
    assert "remedy" in capsys.readouterr().err
