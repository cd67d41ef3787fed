"""Whatever a label, an id or a column is called, it stays text and fits the page."""

import html
import json
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import tileknn
from tests.jobs.report_pages import Page, page_of, text_of

SHOWN_AS = {
    **{
        label: label for label in ("<b>x</b>", "$5_$", "_first", '"><script>alert(1)</script>', "{{ 7 * 7 }}")
    },
    **{label: label for label in ("猫と犬", "قطة سوداء", "می\u200cروم")},
    "bell\a\u202eflip": r"bell\x07\u202eflip",
    "W" * 499 + "!": "W" * 32 + "…" + "W" * 14 + "!",
}
MEASURE = """
const page = frames[0].document;
document.body.textContent = JSON.stringify({
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  drawn: [...page.images].map(image => image.naturalWidth > 0),
  labels: [...page.querySelectorAll("#classes bdi")].map(label => label.innerText),
  requests: frames[0].performance.getEntriesByType("resource").length,
})"""


@pytest.fixture
def page(here):
    labels = np.array(list(SHOWN_AS) * 8, object)
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 10)), columns=list(SHOWN_AS))
    rows = rows.assign(label=labels, id=labels)
    query = rows.copy()
    query[list(SHOWN_AS)] += 5
    return page_of(tileknn.predict, rows, query, label="label", id="id")[1]


def test_labels_stay_text(page):
    for section in ("confusion", "classes", "drift"):
        assert {row[0] for row in page.table(section)} == set(SHOWN_AS.values())
    assert {text_of(label) for label in page.sections["scatter"].iter("bdi")} == set(SHOWN_AS.values())
    assert not any(raw in page.source for raw in ("<script", "<b>x", "\a", "\u202e"))
    addresses = [one.get(name) for one in page.root.iter() for name in ("src", "href") if one.get(name)]
    assert {address[:5] for address in addresses} == {"data:"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_draws_every_plot_and_label_within_a_narrow_window(page, here):
    # The page itself allows no script, so it is measured from a frame around it.
    frame = (
        f'<iframe width="500" srcdoc="{html.escape(page.source)}" onload="{html.escape(MEASURE)}"></iframe>'
    )
    (here / "frame.html").write_text(f'<meta charset="utf-8"><body>{frame}</body>', "utf-8")
    command = [
        *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *(
            "--disable-background-networking",
            "--disable-component-update",
            f"--user-data-dir={here / 'profile'}",
        ),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium refuses to start as root otherwise.
        *("--dump-dom", (here / "frame.html").as_uri()),
    ]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=60).stdout
    measured = json.loads(Page(shown).text())
    assert sorted(measured.pop("labels")) == sorted(SHOWN_AS.values())
    assert measured == {"overflow": 0, "drawn": [True] * 3, "requests": 0}
