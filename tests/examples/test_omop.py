"""examples/omop, on generated rows in SQLite and in PostgreSQL."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flower_secure.analyses import rehearse_study
from flower_secure.tables.database import as_csv, read_query
from tests.consortium.parties import command
from tests.databases import KINDS, new_database

EXAMPLE = Path(__file__).parents[2] / "examples/omop"
DIABETES, HYPERTENSION, END = 201826, 320128, "2024-12-31"


def generated(count=900):
    rng = np.random.default_rng(0)

    def days(first, span, size):
        return (np.datetime64(first) + rng.integers(span, size=size)).astype(str)

    ids = 2**60 + np.arange(count)
    person = {"person_id": ids, "gender_concept_id": rng.choice([8507, 8532, 8532, 0], count)}
    person["year_of_birth"] = rng.integers(1930, 2005, count)
    conditions = {
        "person_id": rng.choice(ids, 4 * count),
        "condition_concept_id": rng.choice([DIABETES, HYPERTENSION, 0], 4 * count),
        "condition_start_date": days("2010-01-01", 5800, 4 * count),
    }
    death = {"person_id": rng.choice(ids, count // 2)}
    death["death_date"] = days("2014-01-01", 4400, count // 2)
    tables = {"person": person, "condition_occurrence": conditions, "death": death}
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}


def cohort_by_pandas(person, condition_occurrence, death):
    def first(concept):
        rows = condition_occurrence.query(f"condition_concept_id == {concept}")
        return rows.groupby("person_id")["condition_start_date"].min()

    diagnosed = first(DIABETES)
    people = person.set_index("person_id").loc[diagnosed.index]
    died_on = death.groupby("person_id")["death_date"].min().reindex(people.index, fill_value="9")
    columns = {
        "age": diagnosed.str[:4].astype(int) - people["year_of_birth"],
        "sex": people["gender_concept_id"].map({8507: "male", 8532: "female"}),
        "hypertension": 1
        * (first(HYPERTENSION).reindex(people.index, fill_value="9") <= diagnosed),
        "diagnosed": diagnosed,
        "followed_to": died_on.where(died_on <= END, END),
        "died": 1 * (died_on <= END),
    }
    return pd.DataFrame(columns).query("age >= 18 and diagnosed <= followed_to")


@pytest.mark.parametrize("kind", KINDS)
def test_the_query_gives_the_cohort_and_its_study(kind, tmp_path):
    tables, plan = generated(), tmp_path / "plan.toml"
    cohort_by_pandas(**tables).to_csv(clean := tmp_path / "clean.csv")
    exact = (EXAMPLE / "plan.toml").read_text().replace("epsilon = 2.0", 'epsilon = "exact"')
    plan.write_text(exact.replace('"schema.toml"', f'"{EXAMPLE}/schema.toml"'))
    with new_database(kind, tmp_path) as database:
        for name, rows in tables.items():
            types = {column: "DATE" if "date" in column else "BIGINT" for column in rows}
            database.create(name, types, rows.astype(object).to_numpy().tolist())
        query = database.query((EXAMPLE / "cohort.sql").read_text().split("\n", 2)[2])
        assert as_csv(read_query(query)) == clean.read_bytes()
        assert "rows" in command("schema", query, "--check", EXAMPLE / "schema.toml")
        found = rehearse_study(plan, [query])
    assert not found.errors
    assert found.analyses == rehearse_study(plan, [clean]).analyses
