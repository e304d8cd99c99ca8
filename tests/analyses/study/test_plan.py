"""A plan that is wrong gives one line that names the cause."""

import pytest

from flower_secure.analyses.study.plan import read_plan
from flower_secure.errors import FileError

ODDS = """
[[analysis]]
name = "odds"
kind = "regression"
family = "logistic"
outcome = "died"
covariates = ["age"]
"""
PLAN = f"format = 1\nepsilon = 1.0\n{ODDS}"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "plan.toml").write_text(text, newline="")
        return read_plan(path)

    return read


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAN.replace("epsilon", "epsilom"), "no key 'epsilom': did you mean 'epsilon'"),
        (PLAN.replace("epsilon = 1.0", ""), 'is missing: it must be a number .* or "exact"'),
        (PLAN.replace("1.0", "0"), "'epsilon' is wrong: it must be a number from"),
        (PLAN.replace("1.0", "true"), "'epsilon' is wrong: it must be a number from"),
        (PLAN.replace("1.0", "nan"), "'epsilon' is wrong: it must be a number from"),
        (PLAN.replace("1.0", '"none"'), "'epsilon' is wrong: it must be a number from"),
        (PLAN.replace("format = 1", ""), "begins with the line format = 1"),
        (PLAN.replace("format = 1", "format = 2"), "format 2, .* upgrade"),
        (PLAN.replace("covariates", "covariate"), "'odds': .* did you mean 'covariates'"),
        (PLAN.replace('"regression"', '"anova"'), "its kind must be one of .*regression"),
        (PLAN.replace('"regression"', '"(cohort)"'), "its kind must be one of"),
        (PLAN.replace('name = "odds"', ""), "analysis 1: the key 'name' is missing"),
        (PLAN.replace('"odds"', '"../odds"'), "its name must have"),
        (PLAN + ODDS.replace("odds", "ODDS"), "two analyses have the same name"),
        (PLAN + "min-cell = 1", "'min-cell' belongs above the first"),
        (PLAN + "share = 1.0\n" + ODDS.replace("odds", "more"), "leave some for each"),
        (PLAN + "share = 0.6\n" + ODDS.replace("odds", "b") + "share = 0.6", "add up to 1 at most"),
        ("format = 1\nepsilon = 1.0", "the key 'analysis' is missing"),
        ("include = { age = [] }\n" + PLAN, "the key 'include.age' is wrong"),
        ("noise = 'central'\n" + PLAN, "'distributed' or 'local'"),
        (PLAN + "[", "not valid TOML"),
        (PLAN + "#" * 2**20, "is over 1,048,576 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named(read, text, cause):
    with pytest.raises(FileError, match=f"plan.toml.*{cause}") as caught:
        read(text)
    assert "\n" not in str(caught.value)


def test_the_hash_follows_what_the_plan_says_and_not_how_it_was_saved(read):
    digest = read(PLAN).digest
    saved_again = "\ufeff# Approved.\r\n" + PLAN.replace("\n", "\r\n").replace("1.0", "1")
    assert read(saved_again).digest == digest
    for old, new in (
        ("1.0", "2.0"),
        ('"age"', '"sex"'),
        ("format = 1", "format = 1\ncolluders = 0"),
    ):
        assert read(PLAN.replace(old, new)).digest != digest


def test_analyses_without_a_share_divide_what_the_others_leave(read):
    text = PLAN + "share = 0.5\n" + ODDS.replace("odds", "b") + ODDS.replace("odds", "c")
    assert read(text).shares() == {"odds": 0.5, "b": 0.25, "c": 0.25}
