"""scikit-learn's own checks of an estimator. The linear member keeps them quick."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxnn.sklearn import Classifier, Regressor

EXPECTED = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A repeated row changes the folds and the batches, where a weight does not."
    )
}


@pytest.mark.filterwarnings("ignore")  # Some checks expect warnings, and catch them by themselves.
@parametrize_with_checks(
    [Classifier(hidden=[]), Regressor(hidden=[])], expected_failed_checks=lambda _: EXPECTED
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
