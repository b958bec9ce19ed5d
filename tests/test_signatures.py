"""The written signatures and docstrings agree with the code behind them."""

import dataclasses
import inspect
import re

import pytest

import survweight as sw
from survweight import api
from survweight.model.arguments import SHARED_ARGUMENTS

FUNCTIONS = {name: f for name in sw.__all__ if inspect.isfunction(f := getattr(sw, name))}
BY_SETTINGS = {
    name: getattr(api, found[1])
    for name, function in FUNCTIONS.items()
    if (found := re.search(r"return _fit\((\w+), \*\*locals", inspect.getsource(function)))
}


@pytest.mark.parametrize("name", BY_SETTINGS)
def test_a_model_function_takes_the_shared_arguments_and_its_learners_settings(name):
    learner, glm = BY_SETTINGS[name], inspect.signature(sw.ipcw_glm).parameters
    expected = {key: glm[key].default for key in ("formula", "data", *SHARED_ARGUMENTS)}
    expected |= {
        field.name: getattr(learner(), field.name) for field in dataclasses.fields(learner)
    }
    if learner.takes_validation:
        expected["validation"] = None
    if learner.models_times:
        del expected["strategy"]
    if name == "tc_svm":  # the paper's two-class SVM has no intercept
        expected["intercept"] = False
    found = inspect.signature(FUNCTIONS[name]).parameters
    assert {key: parameter.default for key, parameter in found.items()} == expected


def test_every_learner_has_a_function():
    classes = (getattr(sw, name) for name in sw.__all__)
    learners = {c for c in classes if inspect.isclass(c) and issubclass(c, sw.Learner)}
    assert learners - set(BY_SETTINGS.values()) == {sw.Learner, sw.Estimator, sw.SurvivalEstimator}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_lists_every_argument_and_no_other(name):
    function = FUNCTIONS[name]
    section = re.search(r"Parameters\n-+\n(.*?)\n\n\w[\w ]*\n-+\n", inspect.getdoc(function), re.S)
    heads = [line.partition(" :")[0] for line in section[1].splitlines() if line[:1].strip()]
    listed = [key.strip(" *") for head in heads for key in head.split(",")]
    assert sorted(listed) == sorted(inspect.signature(function).parameters)
