"""Each patient's count of rounds, stored under a keyed tag in place of the id."""

import hmac
import sqlite3
from collections import Counter
from collections.abc import Sequence

from flower_secure.privacy.ledger_names import among, folded

_TAG_BYTES = 16


def count_round(
    database: sqlite3.Connection, spellings: list[str], patients: Sequence[str], limit: int
) -> list[int]:
    """Count a round for each patient who has had fewer than `limit`, and give their indices.

    A count under another spelling, of the data set or of the id, moves to the first spelling and
    the folded id. A tag cannot be read back, so that happens only when its id is seen again.
    """
    (secret,) = database.execute("SELECT key FROM tag_key").fetchone()
    # A key for each data set, so that the file does not link a patient across them.
    keys = {name: hmac.digest(secret, name.encode(), "sha256") for name in spellings}

    def place(name: str, patient: str) -> tuple[str, bytes]:
        return name, hmac.digest(keys[name], patient.encode(), "sha256")[:_TAG_BYTES]

    rows = database.execute(f"SELECT * FROM patients WHERE dataset {among(spellings)}", spellings)
    before = {(name, tag): rounds for name, tag, rounds in rows}
    after, homes = Counter(before), []
    for patient in patients:
        own = folded(patient)
        places = [place(name, each) for name in spellings for each in dict.fromkeys([own, patient])]
        homes.append(places[0])
        for other in places[1:]:
            after[places[0]] += after.pop(other, 0)
    pool = [index for index, home in enumerate(homes) if after[home] < limit]
    after.update({homes[index] for index in pool})
    database.executemany(
        "DELETE FROM patients WHERE dataset = ? AND tag = ?", before.keys() - after.keys()
    )
    database.executemany(
        "REPLACE INTO patients VALUES (?, ?, ?)",
        sorted((*home, rounds) for home, rounds in after.items() if rounds != before.get(home, 0)),
    )
    return pool
