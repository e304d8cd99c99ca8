"""Several values as the one string that a run config can hold."""

import csv
import io
import os
from collections.abc import Sequence

from flower_secure.errors import SettingError
from flower_secure.files import refuse_url


def join_files(paths: Sequence[str]) -> str:
    for path in paths:
        if os.pathsep in path:
            refuse_url(path)
            raise SettingError("data", path, f"a path without {os.pathsep!r}")
    return os.pathsep.join(paths)


def join_values(values: Sequence[str] | None) -> str | None:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values or ())
    return line.getvalue() or None


def split_values(line: str | None) -> list[str]:
    rows = csv.reader((line or "").splitlines(), skipinitialspace=True)
    return [value for row in rows for value in row]
