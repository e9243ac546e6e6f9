"""scikit-learn estimators over `tabular`. They need the `sklearn` extra."""

from jaxnn.tabular._estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]
