"""The command that makes a dataset anew, for advice that must forget none of its options."""

import shlex
from collections.abc import Iterable

from tileknn.marks import as_typed
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import VALUES_IN_MEMORY, DatasetManifest, ReadingSettings

_MOST_FILES = 50


def import_command(store: Store, more_files: Iterable[str] = (), **changed: str) -> str:
    """The import of all the dataset's files and of `more_files`, with its options and the `changed` ones."""
    manifest = store.manifest
    assert isinstance(manifest, DatasetManifest)
    taken = [one["path"] for one in sorted(manifest.taken_in.values(), key=lambda one: one["start"])]
    # Without an append, the paths as they were given also cover files that go as one.
    first = manifest.inputs.get("source") if not manifest.grown_from else None
    files = list(dict.fromkeys([*((first and first.paths) or taken), *more_files]))
    is_known = 0 < len(files) <= _MOST_FILES and not manifest.version_1_rows
    words = ["tileknn import", shlex.join(files) if is_known else "FILES"]
    usual = vars(ReadingSettings(na_is_text=False))
    for name, value in (vars(manifest.reading) | changed).items():
        flag = f"--{name.replace('_', '-')}"
        if value == usual[name]:
            continue
        if isinstance(value, bool):
            words.append(f"`{flag}`" if value else "`--no-header`")
        else:
            values = value if isinstance(value, tuple) else ["X" if value == VALUES_IN_MEMORY else value]
            words.append(f"`{flag} {as_typed(*values)}`")
    return " ".join([*words, f"`-o {as_typed(store.location)}`", "`--overwrite`"])
