"""Read and check a job file, which names a command, its inputs and its options in TOML."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tileknn.errors import InputError
from tileknn.jobs.settings.options import OPTIONS, SIDE_FILES, Settings, name_hint, options_of
from tileknn.jobs.settings.parsers import names_parts, whole
from tileknn.jobs.summary import JobName

PLACEHOLDER = re.compile(r"\{stem\}|\{parent\}")

_INPUTS: dict[JobName, tuple[str, ...]] = {
    "predict": ("train", "query"),
    "search": ("train", "query"),
    "cv": ("train",),
    "fit": ("train",),
    "dedup": ("data",),
    "outliers": ("data", "query"),
    "import": ("source",),
    "delete": ("dataset", "ids"),
}
_REQUIRED = {
    "search": ("train", "output"),
    "outliers": ("data", "output"),
    "cv": ("train",),
    "delete": _INPUTS["delete"],
}


@dataclass(frozen=True)
class JobFile:
    """The command, inputs and options that a job file names, once they are checked."""

    command: JobName
    train: Any
    query: Any
    options: dict[str, Any]
    min_files: int

    @property
    def changes_dataset(self) -> bool:
        return self.command == "delete" or any(map(self.options.get, ("append", "upsert")))

    @property
    def per_file(self) -> bool:
        """Whether each query file has an output of its own, which makes the query an inbox."""
        return PLACEHOLDER.search(self.options.get("output", "")) is not None


def read_table(path: Path) -> dict[str, Any]:
    """Read a job file, with its keys turned into option names: `Bad-Rows` is `bad_rows`."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    keys = [re.sub("^from$", "from_", key.lower().replace("-", "_")) for key in table]
    if len(set(keys)) < len(keys):
        raise InputError(f"{path} sets {next(key for key in keys if keys.count(key) > 1)!r} twice. Keep one.")
    return dict(zip(keys, table.values(), strict=True))


def log_path(table: dict[str, Any], job: Path) -> Path:
    """Find the job's log. It must have a log's suffix, so that a slip cannot append to a file of data."""
    log = job.parent / str(table.get("log", job.with_suffix(".log.jsonl")))
    is_url = "://" in str(table.get("log"))
    if is_url or log.suffix not in (".jsonl", ".ndjson", ".json", ".log") or log.is_dir():
        raise InputError(f"{job}: log must be a local file whose name ends in .jsonl or .log.")
    return log


def parse_job(table: dict[str, Any]) -> JobFile:
    options = dict(table)
    command = options.pop("command", "predict")
    if not isinstance(command, str) or command not in _INPUTS:
        raise InputError(f"Unknown command {command!r}.{name_hint(str(command), _INPUTS)}")
    if "model" in options and "train" not in options:
        options["train"] = options.pop("model")
    known = ["command", *_INPUTS[command], "log", "min_files"]
    known += [name for name, one in options_of(command).items() if one.metavar != ""]
    for key, value in options.items():
        # Another command's option is left for `Settings.parse` to refuse.
        if key not in known and (key not in OPTIONS or key in options_of(command)):
            raise InputError(f"Unknown key {key!r}.{name_hint(key, known)}")
        paths = value if isinstance(value, list) else [value]
        if key in _INPUTS[command] and not all(isinstance(one, str) for one in paths):
            raise InputError(f"{key} is {value!r}, but must be a path in quotes.")
    required = _REQUIRED.get(command, (*_INPUTS[command], "output"))
    optional = ("query",) if "from_" in options else ()  # That search may be of the training rows themselves.
    if missing := [key for key in required if key not in options and key not in optional]:
        raise InputError(f'{command} needs the key {missing[0]}. Add a line like {missing[0]} = "PATH".')
    options.pop("log", None)
    try:
        min_files = whole(0)(typed := options.pop("min_files", 0))
    except ValueError as error:
        raise InputError(f"min_files is {typed!r}, but must be {error}.") from None
    train, query, *_ = [*(options.pop(key, None) for key in _INPUTS[command]), None]
    job = JobFile(command, train, query, options, min_files)
    Settings.parse(command, options)
    _check_placeholders(job)
    return job


def _check_placeholders(job: JobFile) -> None:
    output = set(PLACEHOLDER.findall(job.options.get("output", "")))
    if output and job.query is None:
        raise InputError(f"{min(output)} in the output stands for each query file, but there is no query.")
    if output and names_parts(job.options["output"]):
        raise InputError("An output for each query file cannot be a folder of parts. Remove its last slash.")
    for key in filter(job.options.__contains__, SIDE_FILES):
        own, name = set(PLACEHOLDER.findall(job.options[key])), "report" if key == "report" else f"{key} file"
        if output - own:
            raise InputError(f"The output has {min(output - own)}, so the {name} needs it too.")
        if own and not output:
            raise InputError(f"The {name} has {min(own)}, so the output needs it too.")
