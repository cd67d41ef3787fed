"""Files that are recognized and not read. Each is refused by its name, with a command that converts it."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from tileknn.errors import InputError
from tileknn.storage.location import Location


class UnreadFormat(NamedTuple):
    """A format that is refused, and the Python that converts it."""

    title: str
    code: str  # With {given} and {saved} for the two paths, and {key} for a table within the file.
    suffix: str  # Of what it saves.
    magic: bytes = b"(?!)"  # A pattern for the start of the content.
    note: str = ""  # A sentence and a space, for what the code does not settle.

    def refusal(self, location: Location, key: str = "") -> InputError:
        given = str(location) if location.is_local else location.name
        saved = (
            f"{location.name.partition('.')[0]}-converted{self.suffix}"  # It must replace no file of theirs.
        )
        code = self.code.format(given=repr(given), saved=repr(saved), key=repr(key))
        # Double quotes suit every shell, unless the path has something that they would not protect.
        typed = shlex.quote(code) if re.search(r'["$`\\!]', code) else f'"{code}"'
        step = "Convert" if location.is_local else "Download it, and convert"
        return InputError(
            f"{location} is {self.title}, which tileknn does not read. {self.note}"
            f"{step} it to {saved} with: python -c {typed}"
        )


_BY_MAGIC = (
    UnreadFormat(
        "a MATLAB 7.3 file",
        "import h5py, numpy; numpy.savez({saved}, **{{name: values[()].T for name, values in "
        "h5py.File({given}).items() if isinstance(values, h5py.Dataset)}})",
        ".npz",
        rb"MATLAB 7\.3 MAT-file",
    ),
    UnreadFormat(
        "a MATLAB file",
        "import numpy, scipy.io; numpy.savez({saved}, **{{name: values for name, values in "
        "scipy.io.loadmat({given}).items() if isinstance(values, numpy.ndarray)}})",
        ".npz",
        rb"MATLAB \d\.\d MAT-file",
    ),
    UnreadFormat(
        "a PyTorch file",
        "import numpy, torch; held = torch.load({given}, 'cpu', weights_only=True); "
        "held = [held] if torch.is_tensor(held) else held; "
        "held = held if isinstance(held, dict) else dict(enumerate(held)); "
        "numpy.savez({saved}, **{{str(name): (one.float() if one.dtype == torch.bfloat16 else one)"
        ".detach().numpy() for name, one in held.items() if torch.is_tensor(one)}})",
        ".npz",
        rb"PK\x03\x04.{26}[^\x00]*/data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P",
    ),
    UnreadFormat(
        "a netCDF-3 file",
        "import xarray; xarray.open_dataset({given}).to_zarr({saved}, write_empty_chunks=True)",
        ".zarr",
        rb"CDF[\x01\x02\x05][\x00\xff]",
    ),
    UnreadFormat(
        "a Matrix Market file",
        "import scipy.io, scipy.sparse; "
        "scipy.sparse.save_npz({saved}, scipy.sparse.csr_array(scipy.io.mmread({given})))",
        ".npz",
        rb"(?i)%%MatrixMarket\s",
        "If its rows are genes, as Cell Ranger's are, read its folder with scanpy's `read_10x_mtx` instead. ",
    ),
)
_READ_ANNDATA = (
    "import anndata, os; (anndata.read_zarr if os.path.isdir({given}) else anndata.read_h5ad)({given})"
)
OLD_ANNDATA = UnreadFormat(
    "in anndata's layout from before 0.7", _READ_ANNDATA + ".write_h5ad({saved})", ".h5ad"
)
LATER_ANNDATA = UnreadFormat(
    "in a later layout of anndata's",
    _READ_ANNDATA + ".write_h5ad({saved}, compat='0.14')",
    ".h5ad",
    note="Upgrade tileknn, or use the anndata that wrote it. ",
)
CELL_RANGER = UnreadFormat(
    "a Cell Ranger matrix",
    "import anndata, h5py, scipy.sparse; group = h5py.File({given})[{key}]; "
    "arrays = tuple(group[name][:] for name in ('data', 'indices', 'indptr')); "
    "cells = anndata.AnnData(scipy.sparse.csr_matrix(arrays, tuple(group['shape'])[::-1])); "
    "cells.obs_names = group['barcodes'].asstr()[:]; "
    "cells.var_names = group['features/name' if 'features' in group else 'gene_names'].asstr()[:]; "
    "cells.write_h5ad({saved})",
    ".h5ad",
)
LOOM = UnreadFormat(
    "a Loom file, whose rows are genes",
    "import anndata.io; anndata.io.read_loom({given}).write_h5ad({saved})",
    ".h5ad",
    note="The package loompy must be installed. ",
)
FILTERED_HDF5 = UnreadFormat(
    "compressed by an HDF5 filter that is not installed",
    "import h5py, hdf5plugin; old = h5py.File({given}); new = h5py.File({saved}, 'w'); "
    "new.attrs.update(old.attrs); old.visititems(lambda name, one: (new.create_group(name) if "
    "isinstance(one, h5py.Group) else new.create_dataset(name, data=one[()], dtype=one.dtype))"
    ".attrs.update(one.attrs)); new.close()",
    ".h5",
    note="The package hdf5plugin has the usual filters. ",
)
# A copy by h5py would lose the links to the coordinates.
FILTERED_NETCDF = FILTERED_HDF5._replace(
    code="import hdf5plugin, xarray; xarray.open_datatree({given}, engine='h5netcdf')"
    ".map_over_datasets(xarray.Dataset.drop_encoding).to_netcdf({saved}, engine='h5netcdf')",
    suffix=".nc",
)
PANDAS_HDF5 = UnreadFormat(
    "a table in pandas' own HDF5 layout",
    "import pandas; pandas.DataFrame(pandas.read_hdf({given}, {key}))"
    ".rename(columns=str).to_parquet({saved})",
    ".parquet",
)
JSON_DOCUMENT = UnreadFormat(
    "one JSON document (not JSON Lines, with a row a line)",
    "import pandas; pandas.read_json({given}, dtype=False, convert_dates=False, precise_float=True)"
    ".rename(columns=str).to_parquet({saved}, index=False)",
    ".parquet",
)
SPARSE_BLOCKS = UnreadFormat(
    "a sparse matrix of blocks or diagonals",
    "import scipy.sparse; scipy.sparse.save_npz({saved}, scipy.sparse.load_npz({given}).tocsr())",
    ".npz",
)
_ARFF = UnreadFormat(
    "an ARFF file",
    "import pandas, scipy.io.arff; pandas.DataFrame(scipy.io.arff.loadarff({given})[0])"
    ".map(lambda cell: cell.decode() if isinstance(cell, bytes) else cell).to_csv({saved}, index=False)",
    ".csv",
)
_LIBSVM = UnreadFormat(
    "a LIBSVM file",
    "import numpy, sklearn.datasets; x, y = sklearn.datasets.load_svmlight_file({given}); "
    "numpy.savez({saved}, format='csr', shape=x.shape, data=x.data, indices=x.indices, indptr=x.indptr, y=y)",
    ".npz",
)
_LIBSVM_LINE = re.compile(
    rb"[-+.,\deE]+(?:\s+qid:\d+)?(?:\s+(?:0|[1-9]\d*):[-+.\deE]+)*+\s*(?:#.*)?", re.DOTALL
)
_CONTROLS = frozenset(range(32)) - frozenset(b"\t\n\v\f\r\x1a\x1b")


def refuse_unread_binary(location: Location, head: bytes) -> None:
    for kind in _BY_MAGIC:
        if re.match(kind.magic, head, re.DOTALL):
            raise kind.refusal(location)


def refuse_unread_text(location: Location, head: Sequence[bytes]) -> None:
    """Refuse ARFF and LIBSVM by their first lines. Both would otherwise pass for a table of categories."""
    lines = [line for line in map(bytes.strip, head) if line and not line.startswith((b"%", b"#"))]
    is_named_arff = location.name.lower().endswith((".arff", ".arff.gz"))
    if is_named_arff or (lines and re.match(rb"@relation\s", lines[0], re.IGNORECASE)):
        raise _ARFF.refusal(location)
    # One pair a line, each of two digits, may be a time of day.
    has_pairs = any(re.search(rb":(?!\d\d$)", line.partition(b"#")[0]) for line in lines)
    if has_pairs and all(map(_LIBSVM_LINE.fullmatch, lines)):
        raise _LIBSVM.refusal(location)


def refuse_binary(location: Location, head: bytes) -> None:
    """Raise unless these first bytes may be text in an encoding of single bytes, or in UTF-8."""
    refuse_unread_binary(location, head)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{location} is a workbook in Excel's old format. Save it as .xlsx or as CSV.")
    if head.startswith(b"PAR1\x15"):
        raise InputError(f"{location} is a Parquet file. Give it the suffix .parquet.")
    head = head[: 2**12]
    # A few control characters serve as separators.
    if b"\0" not in head and len(_CONTROLS.intersection(head)) < 5:
        return
    for encoding in ("utf-16-le", "utf-16-be"):
        text = head[: len(head) // 2 * 2].decode(encoding, "replace").encode()
        if len(text) < 0.75 * len(head) and _CONTROLS.isdisjoint(text):
            raise InputError(
                f"{location} looks like UTF-16 text without a byte-order mark. Pass `--encoding {encoding}`."
            )
    raise InputError(
        f"{location} is binary, and in no format that tileknn knows. Save its rows as .npy, Parquet or CSV."
    )
