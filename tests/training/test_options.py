"""Tests the signatures, docstrings and TypedDicts of the training options."""

import dataclasses
import inspect

import pytest

import jaxnn
from jaxnn._training.keywords import FitBatchesOptions, FitOptions, SweepOptions
from jaxnn._training.options import Options
from tests.support import KEY, problem

KEYWORDS = {jaxnn.fit: FitOptions, jaxnn.fit_batches: FitBatchesOptions, jaxnn.sweep: SweepOptions}


def test_the_typed_keywords_are_the_fields_of_options():
    declared = {name for keywords in KEYWORDS.values() for name in keywords.__annotations__}
    assert declared == {field.name for field in dataclasses.fields(Options)}


@pytest.mark.parametrize("function", KEYWORDS)
def test_type_checkers_and_the_signature_see_the_same_keywords(function):
    keywords, declared = KEYWORDS[function], inspect.signature(inspect.unwrap(function)).parameters
    assert declared["options"].annotation == f"Unpack[{keywords.__name__}]"
    added = inspect.signature(function).parameters.keys() - declared.keys()
    assert added == keywords.__annotations__.keys()
    assert keywords.__required_keys__ == {"key"}


@pytest.mark.parametrize("function", KEYWORDS)
def test_help_shows_an_unannotated_signature_and_describes_every_option(function):
    signature = inspect.signature(function)
    names = signature.parameters
    assert all(f"\n    {name}: " in function.__doc__ for name in names) and "track" in names
    assert all(parameter.annotation is parameter.empty for parameter in names.values())
    assert signature.return_annotation is signature.empty


def test_an_option_of_another_entry_point_or_a_missing_option_raises():
    with pytest.raises(TypeError, match=r"fit\(\) got an unexpected keyword argument 'prefetch'"):
        jaxnn.fit(*problem(), key=KEY, epochs=1, prefetch=False)
    with pytest.raises(TypeError, match="epochs"):
        jaxnn.fit(*problem(), key=KEY)
    with pytest.raises(TypeError, match=r"fit\(\) missing .* 'key'"):
        jaxnn.fit(*problem(), epochs=1)
