"""`demo`: the main job, from files to report, on the handwritten digits that scikit-learn ships."""

import sys
from functools import partial
from pathlib import Path

from sklearn.datasets import load_digits

from tileknn.jobs.commands.perform import perform
from tileknn.jobs.exit_codes import log_warnings
from tileknn.jobs.summary import Summary

_TRAINING_ROWS = 1200


def demo(folder: str) -> Summary:
    digits = load_digits()  # By E. Alpaydin and C. Kaynak, from the UCI repository.
    images, labels = digits.images.astype("uint8"), digits.target
    train, query, output, report = (
        str(Path(folder, name)) for name in ("train.zarr", "query.zarr", "predictions.zarr", "report.html")
    )
    tell = partial(print, file=sys.stderr)
    tell(f"Importing {len(images):,} handwritten digits of 8 × 8 pixels into {folder}, and running")
    tell(f"  tileknn predict {train} {query} -k 3 -o {output} --report {report}")
    tell("The first run also compiles the kernels for this CPU.")
    for rows, dataset in ((slice(_TRAINING_ROWS), train), (slice(_TRAINING_ROWS, None), query)):
        perform("import", images[rows], None, {"label": labels[rows], "output": dataset})
    options = {"k": 3, "output": output, "report": report, "quiet": False}
    log_warnings(summary := perform("predict", train, query, options).summary)
    return summary
