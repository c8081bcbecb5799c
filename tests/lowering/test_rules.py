"""Every built-in rule, through real pnnx and ncnn."""

import pytest
import torch
from rule_cases import CASES
from test_special_functions import FUNCTIONS

from patcher.lowering.operators import Lowerer
from patcher.lowering.rules import load_rules
from patcher.plugins import RULES

ONLY_WITH_DYNAMIC_SIZES = {"arange", "dropout"}  # in test_dynamic_sizes


@pytest.fixture
def reached(monkeypatch):
    """The names of the rules that replace a call, those inside other rules too."""
    names, attempt = set(), Lowerer._attempt

    def noting(self, patch, *args, **kwargs):
        result = attempt(self, patch, *args, **kwargs)
        names.update([getattr(patch.function, "__name__", "")] if result else [])
        return result

    monkeypatch.setattr(Lowerer, "_attempt", noting)
    return names


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rules", CASES)
def test_rule(rules, converts, reached):
    function, draws = CASES[rules]
    converted = converts(function, *(draw() for draw in draws))
    assert set(rules.split()) <= reached
    for seed in (1, 2):
        torch.manual_seed(seed)
        converted.assert_matches(*(draw() for draw in draws))


def test_every_rule_has_a_case():
    load_rules()
    covered = {name for names in CASES for name in names.split()}
    built_in = {name for name, patch in RULES.by_name.items() if patch.is_built_in}
    assert built_in - ONLY_WITH_DYNAMIC_SIZES - set(FUNCTIONS) == covered
