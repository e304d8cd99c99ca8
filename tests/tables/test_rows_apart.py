"""No row has a say in how another is read, and nothing that was stored changes its meaning."""

import csv
import hashlib
import random
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from flower_secure.errors import FileError
from flower_secure.tables.cells import Cells, value_key
from flower_secure.tables.lots import draw_lots
from flower_secure.tables.schema import Column, Schema, load_schema
from flower_secure.tables.table import Reading, read_columns, read_table

ID = {"name": "id", "type": "unused", "tier": "identifier"}
NAMES = ["id", "site", "lab", "weight", "code", "seen", "spare"]
# What could sway a reader that guesses: marks, separators, zeros, zones and the columns' names.
ODD = {
    "id": ["p1", "P01", "P 1", "007", "7", "1.10", "#3", "id", "new"],
    "site": ["NORTH", "east", "01", "site"],
    "lab": ["1,234", "1.234", "1.234,5", "1,234.5", "<2", "1e3", "NA", "", "-1", "lab"],
    "weight": ["70,5", "70.5", "7", ".", "1 000", "weight"],
    "code": ["038.9", "38.90", "a;b;c;d;e;f;g", "a\tb\tc\td\te\tf\tg", '"', "V57", "code", "lab"],
    "seen": ["13/01/2020", "01/13/2020", "2020-01-01T05:00+09:00", "1 Feb 2020", "2400-01-02", ""],
    "spare": ["1,5", "x|y|z", "\n", "spare", "weight", "Total"],
}


def random_case(rng):
    columns = [
        ID | {"similar": rng.choice([None, "same", "different"])},
        {"name": "site", "type": "unused"},
        {"name": "lab", "type": "number", "range": (0, 5000), "censored": "half"},
        {"name": "weight", "type": "number", "range": (0, 2000)},
        {"name": "code", "type": "category", "categories": ("38.9", "V57"), "other": True},
        {"name": "seen", "type": "unused"},
        {"name": "spare", "type": "unused"},
    ]
    keys = {"decimal": rng.choice([None, ".", ","]), "header": rng.random() < 0.7}
    keys |= {"patient_column": "id", "site_column": "site", "date_format": "%d/%m/%Y"}
    rows = [
        [
            f"P{at}",
            rng.choice(["North", "South"]),
            f"{rng.uniform(1, 4):.3f}",
            str(rng.randint(50, 99)),
            rng.choice(["38.9", "V57", "250"]),
            rng.choice(["01/02/2020", "2020-03-04 06:00"]),
            "",
        ]
        for at in range(6)
    ]
    return Schema(columns=columns, **keys), rows


def parsed(path, schema, rows, separator):
    """Give all that was read, by row."""
    rows = [NAMES] * schema.header + rows
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(rows)
    table = read_columns(path, schema, Reading(NAMES[2:5], ["seen"]))
    sites = [site.casefold() for site in table.sites]
    parts = zip(table.values().to_numpy(), table.patients, sites, strict=True)
    places = table.rows - 1 - schema.header
    return {at: (row.tobytes(), *rest) for at, (row, *rest) in zip(places, parts, strict=True)}


@pytest.mark.parametrize(("ending", "cases"), [("csv", 30), ("xlsx", 4)])
def test_changing_one_row_changes_no_other_row(tmp_path, ending, cases):
    rng, path, compared = random.Random(0), tmp_path / f"a.{ending}", 0
    for _ in range(cases):
        schema, rows = random_case(rng)
        schema = schema.model_copy(update={"header": schema.header or ending == "xlsx"})
        separator = rng.choice(",\t|" + ";" * bool(schema.decimal))
        before = parsed(path, schema, rows, separator)
        for _ in range(8):
            at = rng.choice([0, 0, 1, 3, 5])
            odd = {name: rng.choice(ODD[name]) for name in rng.sample(NAMES, rng.choice([1, 2, 4]))}
            changed = [odd.get(name, cell) for name, cell in zip(NAMES, rows[at], strict=True)]
            try:
                after = parsed(path, schema, [*rows[:at], changed, *rows[at + 1 :]], separator)
            except FileError:
                continue
            assert after | {at: None} == before | {at: None}
            compared += 1
    assert compared > 3 * cases


def test_a_patient_cannot_take_the_place_of_the_header(write):
    words = {"type": "category", "categories": ("x", "y"), "other": True}
    columns = [{"name": "a"} | words, {"name": "b"} | words, {"name": "c", "type": "unused"}]
    with pytest.raises(FileError, match="row 1: it looks like a header"):
        read_table(write("a,b,d\nb,a,c\nx,y,x\n"), Schema(columns=columns))
    with pytest.raises(FileError, match="first two rows have different separators"):
        read_table(write("x,x,x\nx;x;x,y,y;y;y\n"), Schema(columns=columns, header=False))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, "cc0de526ebbbd6a4"), ({"as_text": True}, "6d293d528e440e2b")],
)
def test_ids_have_the_hashes_and_lots_of_the_first_release(write, keys, expected):
    ids = ["7", "0012", "P-007", "Ab 9", "3.50", "Straße", "9f3e"]
    path = write("id,x\n" + "".join(f"{each},1\n" for each in ids))

    def read(**more):
        columns = (Column(**ID | keys | more), Column(name="x", type="number", range=(0, 2)))
        return read_table(path, Schema(patient_column="id", columns=columns))

    table = read()
    both = table.patients.tobytes() + draw_lots(table, "side 0").tobytes()
    assert hashlib.sha256(both).hexdigest()[:16] == expected
    assert np.flatnonzero(read(similar="same").patients != table.patients).tolist() == [3]


@pytest.mark.parametrize("as_text", [False, True])
def test_the_quick_keys_of_ids_are_those_of_any_value(as_text):
    rng = random.Random(0)
    cells = Cells.of(
        ["".join(rng.choices("00017.,-+eEPß７ ", k=rng.randint(0, 5))) for _ in range(5000)]
    )
    assert cells.many_keys(as_text).to_pylist() == [value_key(t, as_text) for t in cells.listed]


@pytest.mark.parametrize(
    ("folder", "expected"), [("1", "c24576d4d5b15406"), ("2/consortium", "83687a9b07c4913c")]
)
def test_a_stored_schema_keeps_its_digest(folder, expected):
    schema = load_schema(Path(__file__).parents[1] / "formats" / folder / "schema.toml")
    assert schema.digest.hex().startswith(expected)
    assert schema.model_copy(update={"read_hidden_rows": True}).digest != schema.digest
