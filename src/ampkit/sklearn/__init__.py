"""Bayesian linear regression and classification as scikit-learn estimators. Requires the `sklearn` extra."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("ampkit.sklearn requires scikit-learn: install ampkit's 'sklearn' extra")

from ampkit.sklearn.classifier import AMPClassifier
from ampkit.sklearn.regressor import AMPRegressor

__all__ = ["AMPClassifier", "AMPRegressor"]
