"""Estimators that stand in for scikit-learn's neighbors estimators, built on `search` and the vote.

parameters    what each parameter means, and the option of a job that it stands for
base          what all estimators have: `fit`, the fitted attributes, cloning and pickling
searches      the methods that find neighbors, and the two estimators that do only that
voters        the vote of the nearest rows, or of those within a radius
classifiers   the estimators that predict classes
regressors    the estimators that predict numbers
training      the fitted rows, with scikit-learn's answer for zero vectors under cosine
precomputed   neighbors that are picked from given distances
kept          the way to an answer: a kept index, a direct scan or a job
"""

from sklearn import neighbors

from tileknn.jobs.estimators.classifiers import KNeighborsClassifier, RadiusNeighborsClassifier
from tileknn.jobs.estimators.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
from tileknn.jobs.estimators.searches import KNeighborsTransformer, NearestNeighbors

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
]

# Other libraries look for scikit-learn's classes with `isinstance`. This passes that, and inherits nothing.
for _name in __all__:
    getattr(neighbors, _name).register(globals()[_name])
