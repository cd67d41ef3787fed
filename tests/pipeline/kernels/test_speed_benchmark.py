import json
import subprocess
import sys
from pathlib import Path


def test_the_speed_benchmark_runs_and_checks_its_answers(tmp_path):
    figures, chart = tmp_path / "speed.json", tmp_path / "speed.svg"
    options = ["--tiny", "--only", "outliers,peak", "--json", figures, "--chart", chart]
    command = [sys.executable, "-m", "benchmarks.speed", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| Hostile: outliers, euclidean | 2,000 × 40 × 128 |" in done.stdout
    (row,) = json.loads(figures.read_text())["rows"]
    assert row["exact"]
    assert row["agreement"] > 0.9
    assert "outliers" in chart.read_text()
