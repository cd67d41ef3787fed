"""The command that makes a dataset anew, for advice that must forget none of its options."""

import shlex
from collections.abc import Iterable

from tileknn.storage.column_advice import shell_list
from tileknn.storage.store.group import Store
from tileknn.storage.store.manifest import VALUES_IN_MEMORY, DatasetManifest, ReadingSettings

_MOST_FILES = 50


def import_command(store: Store, more_files: Iterable[str] = (), **changed: str | tuple[str, ...]) -> str:
    """The import of all the dataset's files and of `more_files`, with its options and the `changed` ones.

    Its options are not marked, so it stays a shell's command for a reader in Python or of a job file.
    """
    manifest = store.manifest
    assert isinstance(manifest, DatasetManifest)
    taken = [one["path"] for one in sorted(manifest.taken_in.values(), key=lambda one: one["start"])]
    # Without an append, the paths as they were given also cover files that go as one.
    first = None if manifest.grown_from else manifest.inputs.get("source", manifest.inputs.get("train"))
    files = list(dict.fromkeys([*((first and first.paths) or taken), *more_files]))
    is_known = 0 < len(files) <= _MOST_FILES and not (manifest.version_1_rows or manifest.deleted)
    words = ["tileknn", "import", *(files if is_known else ["FILES"])]
    usual = vars(ReadingSettings(na_is_text=False))
    for name, value in (vars(manifest.reading) | changed).items():
        flag = f"--{name.replace('_', '-')}"
        if value == usual[name]:
            continue
        if isinstance(value, bool):
            words.append(flag if value else "--no-header")
        elif isinstance(value, tuple):
            words += [flag, shell_list(value)]
        else:
            words += [flag, "X" if value == VALUES_IN_MEMORY else value]
    if store.kind == "model" or store.location is None:  # A dataset must not take a model's place.
        return shlex.join([*words, "-o", "NEW.zarr"])
    return shlex.join([*words, "-o", str(store.location), "--overwrite"])
