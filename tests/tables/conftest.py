import numpy as np
import pandas as pd
import pytest

from flower_secure.tables.drafting import draft_schema
from flower_secure.tables.schema import Schema, parse_schema, schema_text


def make_frame():
    """400 made-up visits of about 170 patients."""
    generator, rows = np.random.default_rng(0), 400
    age = generator.integers(20, 90, rows)
    return pd.DataFrame(
        {
            "patient_id": generator.integers(1000, 1200, rows),
            "age": age,
            "cost": generator.normal(1500, 400, rows).round(2),
            "sex": generator.choice(["Male", "Female"], rows),
            "test": generator.choice(["None", "Normal", "Très haut"], rows),
            "stage": generator.integers(1, 4, rows),
            "outcome": np.where(age + generator.normal(0, 10, rows) > 60, "yes", "no"),
        }
    )


@pytest.fixture
def edit():
    def edit(schema, column=None, **keys):
        """Set keys of a schema, or of one of its columns."""
        fields = schema.model_dump()
        named = [each for each in fields["columns"] if each["name"] == column]
        (named[0] if column else fields).update(keys)
        return parse_schema(schema_text(Schema(**fields)))

    return edit


@pytest.fixture
def frame():
    return make_frame()


@pytest.fixture
def write(tmp_path):
    def write(content, name="site.csv", **options):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_bytes(content.encode())
        elif name.endswith(".xlsx"):
            content.to_excel(path, index=False, **options)
        elif name.endswith(".parquet"):
            content.to_parquet(path, **options)
        else:
            content.to_csv(path, index=False, **options)
        return path

    return write


@pytest.fixture
def draft(write):
    def draft(frame, **options):
        options = {"label": "outcome", "patient_column": "patient_id"} | options
        return draft_schema([write(frame, "drafted.csv")], **options)

    return draft


@pytest.fixture(scope="session")
def schema(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "drafted.csv"
    make_frame().to_csv(path, index=False)
    return draft_schema([path], label="outcome", patient_column="patient_id")
