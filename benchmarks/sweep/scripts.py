"""What a user would write in place of each command: `python -m benchmarks.sweep.scripts NAME`.

Each reads and writes files in the working directory, and imports only what it needs, since that is timed too.
"""

import sys

K = 10
GRID = (1, 5, 15)
RESULT = "result.zarr"


def _table():
    import pandas as pd

    table = pd.read_csv("train.csv", engine="pyarrow")
    return table.drop(columns="kind"), table["kind"]


def _classifier():
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), KNeighborsClassifier(K))


def _picture(rows, colors):
    from matplotlib.figure import Figure
    from sklearn.decomposition import PCA

    figure = Figure()
    figure.subplots().scatter(*PCA(2).fit_transform(rows).T, c=colors)
    figure.savefig("out.png")


def _stored(*names):
    import zarr

    return [zarr.open_array(f"{RESULT}/{name}", mode="r")[:] for name in names]


def demo():
    from sklearn.datasets import load_digits

    rows, labels = load_digits(return_X_y=True)
    _picture(rows[::4], _classifier().fit(rows[1::2], labels[1::2]).predict(rows[::4]))


def import_data():
    import zarr

    rows, labels = _table()
    group = zarr.open_group("out.zarr", mode="w")
    for name, values in (("features", rows), ("labels", labels)):
        group.create_array(name, data=values.to_numpy(), compressors=None)


def search():
    import faiss
    import numpy as np

    distances, indices = faiss.knn(np.load("new.npy"), np.load("train.npy"), K)
    np.savez("out.npz", distances=distances, indices=indices)


def predict():
    import pandas as pd

    queries = pd.read_csv("new.csv", engine="pyarrow")
    pd.Series(_classifier().fit(*_table()).predict(queries)).to_csv("out.csv")


def dedup():
    import numpy as np
    import pandas as pd

    pd.DataFrame(np.load("train.npy")).duplicated().to_csv("out.csv")


def cross_validate():
    from sklearn.model_selection import GridSearchCV

    GridSearchCV(_classifier(), {"kneighborsclassifier__n_neighbors": GRID}, refit=False).fit(*_table())


def fit():
    import joblib

    joblib.dump(_classifier().fit(*_table()), "out.joblib")


def export():
    import pyarrow as pa
    import pyarrow.parquet

    names = "prediction", "confidence"
    pyarrow.parquet.write_table(pa.table(_stored(*names), names=names), "out.parquet")


def report():
    import numpy as np

    _picture(np.load("new.npy"), *_stored("prediction"))


def info():
    _stored("prediction", "confidence", "indices", "distances")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
