"""Which spellings of a name, a data set's or a patient's, a ledger takes for one."""

import re
import sqlite3
import unicodedata

# Unicode's default-ignorable characters outside the categories Cc and Cf, and the blank of Braille.
_UNSEEN = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


def folded(name: str) -> str:
    """Spell a name without its case, its Unicode form, and whatever in it does not show."""
    if not (name.isascii() and name.isprintable()):
        name = "".join(
            character
            for character in _UNSEEN.sub("", name)
            if character.isspace() or unicodedata.category(character) not in ("Cc", "Cf")
        )
    # Folding the case can undo the form, and the other way round.
    name = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())
    return " ".join(name.casefold().split())


def spellings(database: sqlite3.Connection, dataset: str) -> list[str]:
    """List the names under which a ledger holds a data set, or else just the one that is given."""
    names = database.execute(
        "SELECT name FROM datasets UNION SELECT dataset FROM runs "
        "UNION SELECT dataset FROM patients UNION SELECT dataset FROM kept ORDER BY 1"
    )
    wanted = folded(dataset)
    return [name for (name,) in names if folded(name) == wanted] or [dataset]


def among(names: list[str]) -> str:
    """Give the SQL that compares a column with these names, which go in as parameters."""
    return f"IN ({', '.join('?' * len(names))})"
