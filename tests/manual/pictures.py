"""Take the manual's pictures of today's product: `python -m tests.manual.pictures`. It needs chromium."""

import os
import shutil
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

from sklearn.datasets import load_iris

import tileknn
from tests.commands import cli
from tests.manual.examples import ROOT, run_page

PICTURES = ROOT / "docs/pictures"
_NOTEBOOK_STYLE = """<meta charset="utf-8"><style>
body { margin: 16px; font: 14px system-ui, sans-serif }
pre { padding: 8px; border: 1px solid #ddd; background: #f5f5f5 }
table { font-size: 13px }
thead { border-bottom: 1px solid #bbb }
tbody tr:nth-child(odd) { background: #f5f5f5 }
</style>"""


def photograph(page, name, width, height):
    command = [
        *("chromium", "--headless", "--disable-gpu", "--hide-scrollbars", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--user-data-dir=profile"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium refuses to start as root otherwise.
        *(
            f"--window-size={width},{height}",
            f"--screenshot={PICTURES / name}",
            Path(page).resolve().as_uri(),
        ),
    ]
    subprocess.run(command, check=True, capture_output=True, timeout=120)


def report():
    cli("demo")
    photograph("tileknn-demo/report.html", "report.png", 1100, 1104)


def notebook():
    """Put a result's HTML below its call, in a page that has only a notebook's fonts and stripes."""
    call = 'tileknn.predict(train, test, label="species", id="flower", k=15, proba=True)'
    iris = load_iris(as_frame=True)
    table = iris.data.assign(species=iris.target_names[iris.target], flower=[f"f{n}" for n in range(150)])
    test = table.sample(50, random_state=0)
    result = eval(call, {"tileknn": tileknn, "train": table.drop(test.index), "test": test})
    Path("cell.html").write_text(f"{_NOTEBOOK_STYLE}<pre>{call}</pre>{result._repr_html_()}", "utf-8")
    photograph("cell.html", "notebook.png", 900, 475)


def scene():
    """Keep the plot that the guide's own example saves."""
    list(run_page((ROOT / "docs/guide/maps.md").read_text("utf-8")))
    shutil.copy("map.png", PICTURES)


if __name__ == "__main__":
    for take in (report, notebook, scene):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            take()
