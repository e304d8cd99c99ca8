"""A site's own SQL query in place of a file, through SQLAlchemy.

The query is a file that ends in .sql, and the comments at its top name the database:

    -- database: postgresql://reader@warehouse.example.org/omop
    -- password-file: /run/secrets/omop
    SELECT ...
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from flower_secure.errors import FileError
from flower_secure.extras import import_extra
from flower_secure.files.writing import PASSWORDS_PLACE
from flower_secure.tables import limits
from flower_secure.tables.cells import Cells, Grid

_DATABASE, _PASSWORD_FILE = "database", "password-file"
_SETTING = re.compile(rf"--[ \t]*({_DATABASE}|{_PASSWORD_FILE})[ \t]*:(.*)")
# Among a URL's options, also inside one that holds a driver's own connection string.
_SECRET = re.compile(r"(password|passwd|pwd|secret|token)\w*\s*=", re.IGNORECASE)
# What a database says of a statement or a connection. Of a value that it cannot convert, it may
# quote the value. These are classes of the standard's SQLSTATE, and SQLite's words.
_STATES_WITHOUT_VALUES = ("08", "0A", "25", "3D", "3F", "42", "53", "57")
_WORDS_WITHOUT_VALUES = re.compile(
    r"no such|ambiguous|near .*syntax error|incomplete input|database is locked|file is not a"
    r"|attempt to write|You can only execute one"
)
_CELLS_AT_ONCE, _MOST_QUERY_BYTES = 1 << 16, 1 << 20

_results: ContextVar[dict[Path, Grid] | None] = ContextVar("queries' results", default=None)


@dataclass(frozen=True, repr=False)
class _Query:
    path: Path
    statement: str
    url: Any


def is_query(path: Path) -> bool:
    return path.suffix.lower() == ".sql"


@contextmanager
def running_queries_once() -> Iterator[None]:
    """Give all who read a query in this block the same rows, as a file would."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def read_query(path: Path) -> Grid:
    """Run the query of a file, or raise FileError."""
    if (results := _results.get()) is None:
        results = {}
    if path not in results:
        library = import_extra("sqlalchemy", "sql", f"{path} is a query")
        results[path] = _run(library, _parse(library, path))
    return results[path]


def as_csv(grid: Grid) -> bytes:
    """Write out a query's rows, for an app that reads its data by itself."""
    texts = {at: column.by_row() for at, column in enumerate(grid.columns)}
    return str(pd.DataFrame(texts).to_csv(index=False, header=grid.names)).encode()


def _parse(library: Any, path: Path) -> _Query:
    limits.check(path, path.stat().st_size, _MOST_QUERY_BYTES, "bytes")
    lines, settings = path.read_text(encoding="utf-8-sig").split("\n"), dict[str, str]()
    # The comments above the query are not sent, but the database's line numbers stay right.
    for at, line in enumerate(map(str.strip, lines)):
        if line and not line.startswith("--"):
            break
        if found := _SETTING.fullmatch(line):
            if found[1] in settings:
                raise FileError(f"{path} has two lines `-- {found[1]}:`, and needs one")
            settings[found[1]] = found[2].strip()
        lines[at] = ""
    try:
        url = library.make_url(settings.get(_DATABASE, ""))
    except (library.exc.ArgumentError, ValueError):
        raise FileError(
            f"{path} must begin with the database's URL, in a line such as `-- {_DATABASE}: "
            f"postgresql://USER@HOST/NAME` or `-- {_DATABASE}: sqlite:///FILE`"
        ) from None
    is_sqlite = url.get_backend_name() == "sqlite"
    # Oracle's tools write USER/PASSWORD@HOST, which would pass for a database's name.
    is_misplaced = not is_sqlite and "@" in (url.database or "")
    options = (f"{key}={value}" for key, value in url.query.items())
    if url.password is not None or is_misplaced or any(map(_SECRET.search, options)):
        raise FileError(f"{path} has a password in its URL: {PASSWORDS_PLACE}")
    if not (statement := "\n".join(lines)).strip():
        raise FileError(f"{path} has no query below its comments")
    if _PASSWORD_FILE in settings:
        url = url.set(password=_read_password(path, settings[_PASSWORD_FILE]))
    if is_sqlite:
        # Only so does SQLite neither make a file that is missing, nor write to one.
        file = (path.parent / (url.database or "")).absolute()
        url = url.set(database=file.as_uri(), query={"mode": "ro", "uri": "true"})
    return _Query(path, statement, url)


def _read_password(path: Path, name: str) -> str:
    try:
        return (path.parent / name).read_text(encoding="utf-8").rstrip("\r\n")
    except (OSError, ValueError):
        # The name is not repeated, since it could be the password itself.
        raise FileError(f"the {_PASSWORD_FILE} that {path} names cannot be read as text") from None


def _run(library: Any, query: _Query) -> Grid:
    path, url = query.path, query.url
    try:
        connection = library.create_engine(url, poolclass=library.NullPool).connect()
    except ImportError as error:
        raise FileError(
            f"{path}: its database needs the driver {error.name}. PostgreSQL's comes with "
            "pip install 'flower-secure[sql]'"
        ) from None
    except (library.exc.SQLAlchemyError, TypeError, ValueError) as error:
        said = _first_line(error).replace(url.password or "\0", "***")
        raise FileError(f"{path}: the database cannot be opened: {said}") from None
    # Nothing commits, so the transaction is rolled back.
    with connection:
        try:
            if url.get_backend_name() != "sqlite":
                connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        except library.exc.SQLAlchemyError:
            raise FileError(
                f"{path}: this database has no read-only transactions: export the rows to a file"
            ) from None
        try:
            options = {"stream_results": True, "no_parameters": True}
            with connection.exec_driver_sql(query.statement, execution_options=options) as result:
                if not (result.returns_rows and result.keys()):
                    raise FileError(f"{path} must hold one SELECT, and nothing else")
                return _collect(path, result)
        except library.exc.SQLAlchemyError as error:
            raise FileError(f"{path}: the query failed: {_without_values(error)}") from None


def _first_line(error: Exception) -> str:
    """SQLAlchemy's own text would repeat the statement."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def _without_values(error: Exception) -> str:
    cause, said = getattr(error, "orig", error), _first_line(error)
    state = getattr(cause, "sqlstate", None) or ""
    if state.startswith(_STATES_WITHOUT_VALUES) or _WORDS_WITHOUT_VALUES.match(said):
        return said
    return (
        f"{type(cause).__name__}. The database's words may quote a patient's value, so to see them "
        "run the query in your SQL client. A date such as 'infinity' must become NULL"
    )


def _collect(path: Path, result: Any) -> Grid:
    """Fetch the rows a few at a time, and stop as soon as they pass a limit."""
    names = list(result.keys())
    limits.check_shape(path, 0, len(names))
    columns, rows, size = [_Column() for _ in names], 0, 0
    for part in result.partitions(max(1, _CELLS_AT_ONCE // len(names))):
        limits.check_shape(path, rows := rows + len(part), len(names))
        for column, values in zip(columns, zip(*part, strict=True), strict=True):
            limits.check(path, size := size + column.extend(values), limits.BYTES, "bytes")
    # SQLite has only 0 and 1, and a schema may list either those or the words.
    words = {"0": "false", "1": "true"}
    labels = {name: words for name, c in zip(names, columns, strict=True) if bool in c.types}
    return Grid([columns.pop(0).cells() for _ in names], names, labels=labels)


class _Column:
    """A column's values as text. Each is written by its own type, since SQLite mixes them."""

    def __init__(self) -> None:
        self.types: set[type] = set()
        self._texts = [pa.array([], pa.string())]
        self._typed: list[NDArray[np.bool_]] = [np.zeros(0, bool)]

    def extend(self, values: Sequence[object]) -> int:
        """Add values, and return the bytes of their text."""
        self.types.update(map(type, values))
        self._typed.append(np.array([not isinstance(value, str) for value in values]))
        texts = pa.array(list(map(_as_text, values)), pa.string())
        self._texts.append(texts)
        return int(texts.buffers()[2].size)

    def cells(self) -> Cells:
        plain = Cells.of(pa.concat_arrays(self._texts))
        codes, kinds = pd.factorize(2 * plain.codes + np.concatenate(self._typed))
        return Cells(plain.texts.take(kinds // 2), codes.astype(np.int32), kinds % 2 == 1)


def _as_text(value: object) -> str:
    """No number passes through a float, which would merge long ids."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "1" if value else "0"
    if isinstance(value, Decimal):
        digits = f"{value:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value.hex() if isinstance(value, bytes | memoryview) else str(value)
