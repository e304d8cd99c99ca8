from collections import Counter

import numpy as np
import pytest

from flower_secure.errors import FileError, SettingError
from flower_secure.tables.sites import divide, read_sites, require_classes, split
from flower_secure.tables.table import read_table


def assert_disjoint(sites):
    everyone = np.concatenate([site.patients for site in sites])
    assert sum(site.count_patients() for site in sites) == len(set(everyone))


@pytest.mark.parametrize("skew", [None, 0.1])
def test_dividing_is_seeded_and_keeps_patients_whole(frame, schema, write, skew):
    table = read_table(write(frame), schema)
    sites = divide(table, 4, 0, skew)
    assert_disjoint(sites)
    assert sorted(np.concatenate([site.rows for site in sites])) == table.rows.tolist()
    assert sites[0].rows.tolist() == divide(table, 4, 0, skew)[0].rows.tolist()
    assert sites[0].rows.tolist() != divide(table, 4, 1, skew)[0].rows.tolist()
    prevalences = [site.first_rows().labels().mean() for site in sites if len(site)]
    assert (np.ptp(prevalences) > 0.4) == (skew is not None)
    with pytest.raises(SettingError, match="sites"):
        divide(table, 0, 0, skew)


def test_a_patient_is_on_one_side(frame, schema, write):
    train, test = split(read_table(write(frame), schema), seed=0)
    assert len(train) + len(test) == len(frame)
    assert len(set(train.ids)) + len(set(test.ids)) == frame.patient_id.nunique()


def test_a_site_column_divides_and_a_patient_stays_at_the_first_site(frame, draft, write, edit):
    frame["hospital"] = np.where(frame.patient_id % 2, "=1+1", "<script>")
    frame.loc[:3, "patient_id"] = 1
    frame.loc[:3, "hospital"] = ["<script>", "=1+1", "=1+1", "<SCRIPT>"]
    schema = draft(frame, site_column="hospital")
    with pytest.raises(FileError, match=r"row 3, column 'patient_id'.*at_several_sites"):
        read_sites([write(frame)], schema)
    sites = read_sites([write(frame)], edit(schema, at_several_sites="first"))
    assert [site.name for site in sites] == ["<script>", "=1+1"]
    assert sum(map(len, sites)) == len(frame) - 2
    assert "row 3, column 'patient_id': the patient is at another site" in sites[1].notes[-1]
    assert_disjoint(sites)


def test_sites_that_number_their_own_patients_must_say_so(frame, schema, write):
    files = [write(frame, "north.csv"), write(frame.iloc[::-1], "south.csv")]
    with pytest.raises(FileError, match=r"south\.csv, row 2, column 'patient_id'.*local"):
        read_sites(files, schema)
    sites = read_sites(files, schema.model_copy(update={"patient_ids": "local"}))
    assert [(site.name, len(site)) for site in sites] == [("north", 400), ("south", 400)]


@pytest.mark.parametrize("skew", [None, 0.01])
@pytest.mark.parametrize("patient_column", ["patient_id", None])
def test_there_may_be_more_sites_than_patients(frame, draft, write, skew, patient_column):
    table = read_table(write(frame.head(3)), draft(frame, patient_column=patient_column))
    sites = divide(table, 500, 0, skew)
    assert len(sites) == 500
    largest = sorted(sites, key=len)[-4:]
    assert sum(len(side) for site in largest for side in split(site, 0)) == 3


@pytest.mark.parametrize(
    "ids", [("Pa", "PA"), ("7", "007"), ("1.1", "1.10"), ("AB 12", "AB12"), ("P7", "P07")]
)
def test_similar_ids_stop_until_the_schema_says_what_they_are(frame, schema, write, edit, ids):
    path = write(frame.head(3).assign(patient_id=["x", *ids]))
    with pytest.raises(FileError, match=r"row [34].*, column 'patient_id': the id differs"):
        read_table(path, schema)
    assert read_table(path, edit(schema, "patient_id", similar="different")).count_patients() == 3
    same = edit(schema, "patient_id", similar="same")
    if "P07" in ids:
        with pytest.raises(FileError, match="write them alike"):
            read_table(path, same)
    else:
        assert read_table(path, same).count_patients() == 2


def test_ids_as_text_keep_their_zeros_and_still_stop_at_case(frame, schema, write, edit):
    schema = edit(schema, "patient_id", as_text=True)
    assert (
        read_table(write(frame.head(2).assign(patient_id=["7", "07"])), schema).count_patients()
        == 2
    )
    with pytest.raises(FileError, match="the id differs"):
        read_table(write(frame.head(2).assign(patient_id=["Pa", "PA"])), schema)


def placed(table, skew):
    """Count each kind of row, with its id, at each site and on each side."""
    return Counter(
        (site.name, side, row.tobytes(), label, None if part.ids is None else part.ids[at])
        for site in divide(table, 3, 0, skew)
        for side, part in enumerate(split(site, 0))
        for at, (row, label) in enumerate(zip(part.features, part.labels, strict=True))
    )


@pytest.mark.parametrize("skew", [None, 0.5])
@pytest.mark.parametrize(
    "roles",
    [
        {},
        {"patient_column": None},
        {"patient_column": None, "drop": ["patient_id", "age", "cost"]},  # Most rows are alike.
    ],
)
def test_removing_a_patient_moves_nobody_else(frame, draft, write, roles, skew):
    schema = draft(frame, **({"label": "stage"} | roles))
    # The first patient is all that there is of a class.
    frame["stage"] = np.where(frame.patient_id == frame.patient_id[0], 1, frame.stage.clip(2))
    owners = frame.patient_id if schema.patient_column else frame.index
    everyone = placed(read_table(write(frame), schema), skew)
    for gone in owners[:6]:
        others = placed(read_table(write(frame[owners != gone], "other.csv"), schema), skew)
        assert not others - everyone
        assert (everyone - others).total() == (owners == gone).sum()


def test_one_class_is_refused_only_if_all_sites_share_it(frame, schema, write):
    well, ill = (read_table(write(frame.assign(outcome=label)), schema) for label in ("no", "yes"))
    require_classes([well, ill])
    with pytest.raises(FileError, match="column 'outcome': every row has the same class"):
        require_classes([well, well])
