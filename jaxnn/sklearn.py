"""scikit-learn estimators that wrap `jaxnn.tabular`. They need the `sklearn` extra."""

from jaxnn.tabular._estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]
