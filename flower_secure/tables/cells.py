"""A file as a grid of text, and the row that names its columns.

A column's cells know which spellings mean the same, and which numbers they are.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING_MARKS = ("", "?", "NA", "N/A", "#N/A", "NaN", "NULL")
# How SAS, Stata and SPSS write their kinds of missing value.
PACKAGE_MARKS = frozenset([".", "._", "#null!", *(f".{chr(code)}" for code in range(97, 123))])
# What a lab writes before a limit that it cannot measure beyond.
CENSORED = "[<>≤≥]=? ?"

_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?")
_USUAL_MARKS = pc.SetLookupOptions(pa.array([*MISSING_MARKS, "."]))
_SHORT_WORDS = frozenset(["y", "n", "no", "m", "f", "t"])
_PRINTABLE = bytes(range(32, 127))
# Made plain, the raised digits of 10⁵ or of a footnote's mark would give another number.
_RAISED = re.compile(r"^([-+<>≤≥=\s\d.,]*[\d\s])(?=[⁰¹²³⁴-⁹]+\s*$)")
_NO_TEXT = pa.scalar(None, pa.string())

# The header is looked for among so many rows that are not empty.
TOP_ROWS = 100
# What a workbook's values do not show.
FORMULA = "a formula has no saved value: open the workbook in a spreadsheet, and save it"
HIDDEN = "the row is hidden: show it, delete it, or put read_hidden_rows = true in the schema"
MERGED = (
    "the cell is merged with the one above: give each row its own value, or put "
    "fill_merged_cells = true in the schema"
)
SPANNED = "the cell is merged with the one to its left: give each column its own value"


def tidy(text: str) -> str:
    """Remove the differences that a reader cannot see."""
    text = text if text.isascii() else _RAISED.sub(r"\1^", text)
    return " ".join(unicodedata.normalize("NFKC", text).split())


@lru_cache(maxsize=1 << 15)
def name_key(name: str) -> str:
    """Give the same text for all spellings of a column's name."""
    return tidy(name.replace("_", " ")).casefold()


@lru_cache(maxsize=1 << 12)
def value_key(text: str, as_text: bool = False) -> str:
    """Give the same text for all spellings of a category: `Male` and `MALE`, `1` and `1.0`.

    With `as_text`, the digits of a code count as they are written.
    """
    key = tidy(text).casefold()
    if as_text or not _PLAIN_NUMBER.fullmatch(key):
        return key
    digits = f"{Decimal(key.replace(',', '.')):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def written_key(text: str) -> str:
    """Keep a category as it is written, as `Aa` beside `aa`. A usual mark has its `value_key`."""
    return key if (key := value_key(text)) in MISSING_KEYS else tidy(text)


def is_number(text: str) -> bool:
    return _PLAIN_NUMBER.fullmatch(text.casefold()) is not None


MISSING_KEYS = frozenset([*map(value_key, MISSING_MARKS), *PACKAGE_MARKS])


@dataclass(frozen=True, eq=False, repr=False)
class Cells:
    """A column's distinct texts, and for each row the index of its own.

    Most columns repeat a few texts, so each is stored and interpreted once. `typed` marks the
    texts that the file holds as numbers or dates, which no decimal mark or layout applies to.
    From `rounded_from` on, the file's type cannot hold every whole number.
    """

    texts: pa.StringArray
    codes: NDArray[np.int32]
    typed: NDArray[np.bool_] = field(default_factory=lambda: np.array(False))
    rounded_from: float = np.inf

    @classmethod
    def of(cls, column: pa.Array | Iterable[str]) -> "Cells":
        """Take a column of texts, in which a null is an empty cell."""
        column = column if isinstance(column, pa.Array) else pa.array(column, pa.string())
        coded = (column.fill_null("") if column.null_count else column).dictionary_encode()
        texts = coded.dictionary.cast(pa.string())
        characters = bytes(texts.buffers()[2] or b"")
        if characters.translate(None, _PRINTABLE) or b"  " in characters:
            texts = pa.array(map(tidy, texts.to_pylist()), pa.string())
        elif b" " in characters:
            texts = pc.ascii_trim_whitespace(texts)
        return cls(texts, coded.indices.to_numpy())

    @cached_property
    def listed(self) -> list[str]:
        """The distinct texts."""
        return list(self.texts.to_pylist())

    @cached_property
    def plain_numbers(self) -> NDArray[np.float64] | None:
        """Each text's number, or NaN for a usual mark. None if any text needs a closer look."""
        unmarked = pc.if_else(pc.is_in(self.texts, options=_USUAL_MARKS), _NO_TEXT, self.texts)
        try:
            values = unmarked.cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        numbers: NDArray[np.float64] = values.to_numpy(zero_copy_only=False)
        return numbers if np.isfinite(numbers).sum() + values.null_count == len(values) else None

    def take(self, rows: NDArray[np.intp]) -> "Cells":
        codes, is_used = self.codes[rows], np.zeros(len(self.texts), bool)
        is_used[codes] = True
        typed = self.typed[is_used] if self.typed.ndim else self.typed
        places = is_used.cumsum(dtype=np.int32) - 1
        texts = self.texts.take(np.flatnonzero(is_used))
        return Cells(texts, places[codes], typed, self.rounded_from)

    def by_row(self) -> list[str]:
        return [self.listed[code] for code in self.codes.tolist()]

    def filled(self) -> NDArray[np.bool_]:
        return np.asarray(pc.binary_length(self.texts).to_numpy() > 0)[self.codes]

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        """Mark the distinct texts that a regular expression covers whole."""
        found = pc.match_substring_regex(self.texts, f"^(?:{pattern})$")
        return np.asarray(found.to_numpy(zero_copy_only=False))

    def value_keys(self, key: Callable[[str], str] = value_key) -> NDArray[np.object_]:
        """The key of each distinct text."""
        return np.array([*map(key, self.listed)], dtype=object)

    def many_keys(self, as_text: bool) -> pa.StringArray:
        """The `value_key` of millions of texts, such as ids, of which few need a closer look."""
        keys, is_odd = pc.ascii_lower(self.texts), ~np.asarray(pc.string_is_ascii(self.texts))
        if not as_text:
            keys = pc.replace_substring_regex(keys, r"^0+(\d+)$", r"\1")
            is_odd |= self.matches(f"(?i){_PLAIN_NUMBER.pattern}") & ~self.matches(r"\d+")
        odd = [value_key(text, as_text) for text in self.texts.filter(is_odd).to_pylist()]
        return pc.replace_with_mask(keys, pa.array(is_odd), pa.array(odd, pa.string()))

    def among(self, keys: Iterable[str]) -> NDArray[np.bool_]:
        """Mark the distinct texts that have one of these value keys."""
        wanted = set(keys)
        return np.array([key in wanted for key in self.value_keys()], bool)

    def counts(self) -> NDArray[np.intp]:
        """The number of rows with each distinct text."""
        return np.bincount(self.codes, minlength=len(self.texts))

    def merged_codes(self) -> NDArray[np.bool_]:
        """Mark the texts that look like codes, and are another's as a number: 038.9 and 38.9."""
        odd = self.matches(r"0\d[\d.]*|\d+[eE]\d+|\d+\.\d*[1-9]0+")
        return odd & clashes(self.many_keys(False), self.many_keys(True)) if odd.any() else odd

    def cased_codes(self) -> NDArray[np.bool_]:
        """Mark the texts that differ from another only in case, which may be what they say.

        `Male` and `MALE` are one word, but `Aa` and `aa` are genotypes, and `mU` is not `MU`.
        """
        spellings, keys = defaultdict[str, set[str]](set), self.value_keys()
        for key, text in zip(keys, self.listed, strict=True):
            spellings[key].add(text)

        def is_one_word(key: str, texts: set[str]) -> bool:
            if len(texts) == 1 or key in MISSING_KEYS or key in _SHORT_WORDS or is_number(key):
                return True
            is_plain = all(t in (t.lower(), t.upper(), t.title(), t.capitalize()) for t in texts)
            return is_plain and len({*filter(str.isalpha, key)}) > 2

        return self.among(key for key, texts in spellings.items() if not is_one_word(key, texts))


def clashes(keys: pa.StringArray, spellings: pa.StringArray) -> NDArray[np.bool_]:
    """Mark the keys that come with more than one spelling."""
    if keys.equals(spellings):
        return np.zeros(len(keys), bool)
    groups = keys.dictionary_encode().indices.to_numpy()
    one_of = np.zeros(len(groups), np.intp)
    one_of[groups] = np.arange(len(groups))
    differs = np.asarray(pc.not_equal(spellings, spellings.take(one_of[groups])))
    return np.isin(groups, groups[differs])


def parse(cells: Cells, decimal: str) -> NDArray[np.float64]:
    """Read the distinct texts with this decimal mark. What is not a finite number becomes NaN."""
    if decimal == "." and cells.plain_numbers is not None:
        return cells.plain_numbers
    between = "[ '’,]" if decimal == "." else "[ '’.]"
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({between}[0-9]{{3}})+)"
    fits = cells.matches(
        rf"[-+−]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?"
    )
    plain = pc.replace_substring_regex(cells.texts.filter(fits), rf"^\+|{between}", "")
    plain = pc.replace_substring(pc.replace_substring(plain, decimal, "."), "−", "-")
    values = np.full(len(fits), np.nan)
    values[fits] = plain.cast(pa.float64()).to_numpy()
    if decimal == "," and cells.typed.any():
        values = np.where(cells.typed, parse(cells, "."), values)
    return np.where(np.isfinite(values), values, np.nan)


def limits_of(cells: Cells) -> Cells:
    """Turn `<5` into `5`."""
    texts = pc.replace_substring_regex(cells.texts, rf"^{CENSORED}([-\d.,])", r"\1")
    return replace(cells, texts=texts)


def numbers_of(cells: Cells, decimal: str | None, censored: str | None) -> NDArray[np.float64]:
    """Give each distinct text's number, or NaN, by the schema's keys of these names."""
    values = parse(limits_of(cells) if censored else cells, decimal or ".")
    if censored == "half":
        values = np.where(cells.matches("[<≤].*") & (values > 0), values / 2, values)
    # Adding 0 turns -0 into 0, which is the same value with other bytes.
    return values + 0.0


def thousands_pattern(marks: str) -> str:
    """Give a regular expression for the likes of `1,234`, with one of these marks."""
    return rf"[1-9]\d?\d?[{marks}]\d{{3}}"


def in_doubt(cells: Cells, marks: str) -> NDArray[np.bool_]:
    """Mark the texts such as `1,234`, in which one of these marks may be decimal or thousands."""
    return cells.matches(rf"({CENSORED})?[-+−]?{thousands_pattern(marks)}") & ~cells.typed


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """A file with its titles, header and empty rows.

    A database's rows make one as `Grid([typed_cells(column), ...], names)`.

    Attributes
    ----------
    names
        Set where the format keeps them apart from the rows.
    separator, widths
        Those of a text file. A row's width is its number of fields.
    labels
        By a column's name, the words that a statistical package shows for its codes.
    titles
        By a column's name, the label that such a package has for it.
    doubts
        By a problem and a column's place, the rows in which a workbook's value may mislead.
    """

    columns: list[Cells]
    names: list[str] | None = None
    separator: str | None = None
    widths: NDArray[np.int32] | None = None
    labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    doubts: Mapping[tuple[str, int], Sequence[int]] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)

    def filled_rows(self) -> NDArray[np.intp]:
        filled = np.zeros(len(self.columns[0].codes) if self.columns else 0, bool)
        for column in self.columns:
            if (filled := filled | column.filled()).all():
                break
        return np.flatnonzero(filled)

    def texts(self, rows: NDArray[np.intp]) -> list[list[str]]:
        columns = [column.texts.take(column.codes[rows]).to_pylist() for column in self.columns]
        return [list(row) for row in zip(*columns, strict=True)]


def typed_cells(column: pa.Array | pa.ChunkedArray) -> Cells:
    """Write out a column of any type. Bytes that are no text, such as an id's, become hex."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    column = getattr(column, "storage", column)
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    coded = column.dictionary_encode()
    try:
        texts = coded.dictionary.cast(pa.string())
    except pa.ArrowException:
        texts = pa.array(map(_written, coded.dictionary.to_pylist()), pa.string())
    distinct = Cells.of(pa.concat_arrays([texts, pa.array([""])]))
    codes = coded.indices.cast(pa.int32()).fill_null(len(texts)).to_numpy()
    kind = coded.dictionary.type
    is_typed = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
    rounded_from = {pa.float32(): 2.0**24, pa.float64(): 2.0**53}.get(kind, np.inf)
    return Cells(distinct.texts, distinct.codes[codes], np.array(is_typed), rounded_from)


def _written(value: object) -> str:
    if not isinstance(value, bytes):
        return str(value)
    text = value.decode(errors="surrogateescape")
    return text if text.isprintable() else value.hex()


def is_comment(row: Sequence[str]) -> bool:
    return next(filter(None, row), "").startswith("#")


def find_header(top: Sequence[Sequence[str]], names: Collection[str]) -> tuple[int, int]:
    """Give the number of these names in the first row with the most of them, and that row's place.

    A comment loses a tie. A name that is a number could be a patient's value, and does not count.
    """
    wanted, ranks = {name_key(name) for name in names if not is_number(name)}, [(0, True, 0)]
    for at, row in enumerate(top if wanted else ()):
        ranks.append((len(wanted.intersection(map(name_key, row))), not is_comment(row), -at))
        if ranks[-1][:2] == (len(wanted), True):
            break
    count, _, at = max(ranks)
    return count, -at
