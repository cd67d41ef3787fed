"""The estimators that predict classes."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from tileknn.errors import InputError
from tileknn.jobs.estimators.parameters import documented
from tileknn.jobs.estimators.voters import NearestVoter, RadiusVoter, Voter
from tileknn.pipeline.outcomes import Outcomes
from tileknn.storage.rows import Array, MemoryRows

_ATTRIBUTES = {
    "classes_": "The sorted labels. For several outputs, a list with those of each.",
    "outputs_2d_": "Whether there are several outputs.",
}


@dataclass(eq=False, repr=False, kw_only=True)
class _Classifier(ClassifierMixin, Voter):  # type: ignore[misc]
    ties: str = "lowest"

    def _fit_outputs(self, y: Any) -> None:
        labels = self._checked_outputs(y, None)
        if self.outputs_2d_ and labels.shape[1] == 1:
            column_or_1d(labels, warn=True)
            self.outputs_2d_ = False
        check_classification_targets(labels if self.outputs_2d_ else labels[:, 0])
        # The votes are for the classes' ranks, since the classes may be of any type.
        ranked = [np.unique(column, return_inverse=True) for column in labels.T]
        self._classes = [classes for classes, _ in ranked]
        self._outcomes = [Outcomes(MemoryRows(ranks), np.arange(len(classes))) for classes, ranks in ranked]
        self.classes_ = self._classes if self.outputs_2d_ else self._classes[0]

    def predict(self, X: Any) -> Array:
        """Give the class that wins the vote: one for each query, or queries × outputs.

        `X` has the queries. If it is None, each training row is predicted from the others.
        """
        return self._joined([self._labels(*one) for one in enumerate(self._vote(X, "prediction", -1))])

    def predict_proba(self, X: Any) -> Any:
        """Give each class's share of the vote, as queries × `classes_`. For several outputs, give a list
        with those of each.

        `X` has the queries. If it is None, each training row is predicted from the others.
        """
        shares = [self._shares(*one) for one in enumerate(self._vote(X, "proba", 0))]
        return shares if self.outputs_2d_ else shares[0]

    def _labels(self, output: int, ranks: Array) -> Array:
        """The labels to return for the ranks that have won."""
        return np.asarray(self._classes[output][ranks])

    def _shares(self, output: int, shares: Array) -> Array:
        """The probabilities to return for these shares of the vote."""
        return shares

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@documented(**_ATTRIBUTES)
@dataclass(eq=False, repr=False)
class KNeighborsClassifier(_Classifier, NearestVoter):
    """Predicts the class that the nearest training rows vote for.

    >>> KNeighborsClassifier(3).fit([[0], [4], [5]], ["a", "b", "b"]).predict([[3]]).tolist()
    ['b']
    """


@documented(**_ATTRIBUTES, outlier_label_="A list with each output's outlier label, or None.")
@dataclass(eq=False, repr=False, kw_only=True)
class RadiusNeighborsClassifier(_Classifier, RadiusVoter):
    """Predicts the class that all training rows within a radius vote for.

    A query that has none gets `outlier_label`, with a probability of 1. If that is no class of the training
    rows, all its probabilities are 0, and `predict_proba` warns of it.

    >>> classifier = RadiusNeighborsClassifier(2.0, outlier_label="unknown")
    >>> classifier.fit([[0], [4], [5]], ["a", "b", "b"]).predict([[3], [20]]).tolist()
    ['b', 'unknown']
    """

    outlier_label: Any = None

    def _fit_outputs(self, y: Any) -> None:
        super()._fit_outputs(y)
        self.outlier_label_ = None if self.outlier_label is None else self._outlier_labels()

    def _outlier_labels(self) -> list[Any]:
        given, outputs = self.outlier_label, len(self._classes)
        if isinstance(given, str) and given == "most_frequent":
            counts = (one.class_counts([np.arange(self.n_samples_fit_)]) for one in self._outcomes)
            return [classes[own.argmax()] for classes, own in zip(self._classes, counts, strict=True)]
        labels = list(given) if np.iterable(given) and not isinstance(given, str) else [given] * outputs
        if len(labels) != outputs:
            raise InputError(f"outlier_label has {len(labels)} labels, but y has {outputs} outputs.")
        for label, classes in zip(labels, self._classes, strict=True):
            # NumPy would turn the numbers among them into text.
            is_mixed = classes.dtype != object and isinstance(label, str) != (classes.dtype.kind == "U")
            if np.ndim(label) or is_mixed:
                raise TypeError(
                    f"outlier_label {label!r} must be one value of the kind of the classes {classes}."
                )
        return labels

    def _outlier_label(self, output: int, is_outlier: Array) -> Any:
        if self.outlier_label_ is None:
            raise InputError(
                f"No neighbors found within radius={self.radius} for {is_outlier.sum()} of the queries, such "
                f"as row {is_outlier.argmax()} (counting from 0). Use a larger radius, or an outlier_label."
            )
        return self.outlier_label_[output]

    def _labels(self, output: int, ranks: Array) -> Array:
        if not (is_outlier := ranks < 0).any():
            return super()._labels(output, ranks)
        classes, label = self._classes[output], self._outlier_label(output, is_outlier)
        # The rank -1 finds the label at the end. One that is a class must not widen the classes' type.
        own = classes[classes == label]
        return np.append(classes, own if len(own) else label)[ranks]

    def _shares(self, output: int, shares: Array) -> Array:
        if (is_outlier := shares.max(axis=1) == 0).any():
            label = self._outlier_label(output, is_outlier)
            shares[is_outlier] = is_its = self._classes[output] == label
            if not is_its.any():
                message = (
                    f"Outlier label {label} is not in training classes, so outliers' probabilities are 0."
                )
                warnings.warn(message, stacklevel=2)
        return shares
