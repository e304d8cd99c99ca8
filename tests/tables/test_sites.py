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
    assert min(site.count_patients() for site in sites) >= 10
    assert sites[0].rows.tolist() == divide(table, 4, 0, skew)[0].rows.tolist()
    assert sites[0].rows.tolist() != divide(table, 4, 1, skew)[0].rows.tolist()
    prevalences = [site.first_rows().labels().mean() for site in sites]
    assert (np.ptp(prevalences) > 0.4) == (skew is not None)
    with pytest.raises(SettingError, match="sites"):
        divide(table, 100, 0, skew)


def test_a_patient_is_on_one_side(frame, schema, write):
    train, test = split(read_table(write(frame), schema), seed=0)
    assert len(train) + len(test) == len(frame)
    assert len(set(train.ids)) + len(set(test.ids)) == frame.patient_id.nunique()


def test_a_site_column_divides_and_a_patient_stays_at_the_first_site(frame, draft, write):
    frame["hospital"] = np.where(frame.patient_id % 2, "=1+1", "<script>")
    frame.loc[:3, "patient_id"] = 1
    frame.loc[:3, "hospital"] = ["<script>", "=1+1", "=1+1", "<SCRIPT>"]
    sites = read_sites([write(frame)], draft(frame, site_column="hospital"))
    assert [site.name for site in sites] == ["<script>", "=1+1"]
    assert sum(map(len, sites)) == len(frame) - 2
    assert "row 3, column 'patient_id': the patient is at another site" in sites[1].notes[-1]
    assert_disjoint(sites)


def test_sites_that_number_their_own_patients_must_say_so(frame, schema, write):
    files = [write(frame, "north.csv"), write(frame, "south.csv")]
    with pytest.raises(FileError, match=r"south\.csv, row 2, column 'patient_id'.*local"):
        read_sites(files, schema)
    sites = read_sites(files, schema.model_copy(update={"patient_ids": "local"}))
    assert [(site.name, len(site)) for site in sites] == [("north", 400), ("south", 400)]


def test_a_site_with_three_rows_cannot_train(frame, schema, write):
    with pytest.raises(FileError, match=r"site\.csv: this site has 3 patients"):
        split(read_table(write(frame.head(3)), schema), seed=0)


def test_one_class_is_refused_only_if_all_sites_share_it(frame, schema, write):
    well, ill = (read_table(write(frame.assign(outcome=label)), schema) for label in ("no", "yes"))
    require_classes([well, ill])
    with pytest.raises(FileError, match="column 'outcome': every row has the same class"):
        require_classes([well, well])
