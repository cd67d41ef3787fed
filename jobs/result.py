"""What the Python functions return."""

from collections.abc import Callable, Mapping

import numpy as np

from tileknn.jobs.settings.spelling import in_python, spelling
from tileknn.jobs.summary import Summary
from tileknn.storage.rows import Array
from tileknn.storage.store.group import Store


class Result:
    """The summary and the arrays of a finished job.

    `summary` is what `--json` prints. Each array is an attribute, read whole on first use; for a
    result larger than RAM, open the output with Zarr instead. A dataset or model can be passed on as
    the `train` or `query` of another job.
    """

    def __init__(
        self, summary: Summary, readers: Mapping[str, Callable[[], Array]], store: Store | None = None
    ) -> None:
        self.summary = summary
        self.store = store
        self._readers = readers

    def __getattr__(self, name: str) -> Array:
        readers = self.__dict__.get("_readers", {})
        if name not in readers:
            raise AttributeError(f"This result has no {name!r}. It has: {', '.join(['summary', *readers])}.")
        with spelling(in_python):
            values: Array = readers[name]()
        if name == "prediction" and values.dtype == bool and (is_unanswered := self.status != "ok").any():
            values = np.where(is_unanswered, np.array(None), values)  # False would pass for an answer.
        setattr(self, name, values)
        return values

    def __dir__(self) -> list[str]:
        return ["summary", *self._readers]

    def __repr__(self) -> str:
        return (
            f"<tileknn {self.summary['command']} result: {self.summary['rows']} rows; {', '.join(dir(self))}>"
        )
