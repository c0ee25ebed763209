"""The released rules give what they gave at their release."""

import json

import pytest

from . import runs

RECORDED = json.loads(runs.FILE.read_text())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("run", "rule"), runs.PAIRS)
def test_a_run_ends_where_it_did(rule, run):
    assert runs.outcome(run, rule) == pytest.approx(RECORDED[rule][run], rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("rule", runs.RULES)
def test_a_rule_brings_the_defaults_that_it_did(rule):
    assert runs.defaults(rule) == RECORDED[rule]["defaults"]
