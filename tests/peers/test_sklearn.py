"""Runs scikit-learn's estimator checks. `hidden=[]` trains only linear models, which is quick."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxnn.sklearn import Classifier, Regressor

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A repeated row changes the folds and the batches, but a weight does not."
    )
}


@pytest.mark.filterwarnings("ignore")  # Some checks expect warnings, and catch them.
@parametrize_with_checks(
    [Classifier(hidden=[]), Regressor(hidden=[])],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimators_pass_scikit_learns_checks(estimator, check):
    check(estimator)
