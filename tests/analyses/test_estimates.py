import math

from flower_secure.analyses.estimates import Estimate, show_terms


def ratio(term, value, se):
    return Estimate.wald(term, math.log(value), se)


def test_a_ratio_is_printed_for_the_units_asked_or_for_enough_to_read_it():
    terms = [ratio("age", 1.03, 0.005), ratio("pgr", 0.99935, 0.0001), ratio("arm: B", 1, 0.005)]
    listing, forest = show_terms(terms[:2], "Odds ratio", True, per={"age": 10, "pgr": None})
    assert [row[:4] for row in listing.rows] == [
        ("age (per 10)", "1.34", "1.22", "1.48"),
        ("pgr (per 100)", "0.94", "0.92", "0.96"),
    ]
    assert [row[0] for row in forest.rows] == ["age (per 10)", "pgr (per 100)"]
    assert show_terms(terms[2:], "Odds ratio", True)[0].rows[0][:2] == ("arm: B", "1.000")


def test_crude_estimates_counts_and_reference_levels_stand_beside_the_adjusted():
    terms = [Estimate.withheld("age"), ratio("arm: B", 2, 0.1)]
    counts = {"Events": {"arm: A": "10/50", "arm: B": "20/50"}}
    crude = [ratio("arm: B", 3, 0.1)]
    order = ["age", "arm: A", "arm: B"]
    listing, _ = show_terms(terms, "Odds ratio", True, order=order, beside=counts, crude=crude)
    assert listing.header[1:3] == ("Events", "Crude odds ratio")
    assert listing.rows == [
        ("age", "", "", "", "", "no estimate", "", "", ""),
        ("arm: A", "10/50", "Reference", "", "", "Reference", "", "", ""),
        ("arm: B", "20/50", "3.00", "2.47", "3.65", "2.00", "1.64", "2.43", "<0.001"),
    ]
