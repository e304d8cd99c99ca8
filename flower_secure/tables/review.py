"""What the `schema` command tells its user. Names are quoted, so that they stay plain text."""

import numpy as np

from flower_secure.tables.features import digest, feature_names
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table


def describe_draft(schema: Schema) -> str:
    used, features = len(schema.feature_columns), len(feature_names(schema))
    lines = [f"{used} of {len(schema.columns)} columns give {features} features."]
    lines += [f"  {column.name!r}: {column.note}" for column in schema.columns if column.note]
    if schema.label and schema.positive:
        label = schema.label_column
        negative = [level for level in label.levels if level not in schema.positive]
        lines += [f"These labels count as negative: {', '.join(map(repr, negative))}."]
    if schema.label is None:
        lines.append("There is no label: training needs --label.")
    if schema.patient_column is None:
        lines.append("Each row counts as a patient. If patients recur, give --patient-column.")
    lines.append("The draft comes from the data, and no ε covers it. Review it before sharing it.")
    return "\n".join(lines)


def describe_site(site: Table) -> str:
    parts = [f"{len(site):,} rows", f"{site.count_patients():,} patients"]
    if site.schema.label:
        counts = np.bincount(site.labels(), minlength=len(site.schema.classes))
        parts.append("classes " + " / ".join(f"{count:,}" for count in counts))
    parts += [f"{len(feature_names(site.schema))} features", f"digest {digest(site)}"]
    return f"Site {site.name!r}: {', '.join(parts)}"
