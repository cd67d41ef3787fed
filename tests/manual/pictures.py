"""Take the manual's pictures of today's product: `python -m tests.manual.pictures`. It needs chromium."""

import os
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.commands import cli
from tests.manual.examples import ROOT

PICTURES = ROOT / "docs/pictures"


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


if __name__ == "__main__":
    for take in (report,):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            take()
