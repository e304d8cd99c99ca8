"""The app's own lines in Flower's log, marked so that the launcher can pick them out."""

import logging

MARK = "flower-secure: "


def announce(*lines: str) -> None:
    for line in lines:
        logging.getLogger("flwr").info("%s%s", MARK, line)


class ProgressFilter:
    """Keeps the app's announcements, and the coordinator's warnings once the app has begun.

    Earlier warnings are Flower's notes on its own defaults, which a user cannot act on.
    """

    def __init__(self) -> None:
        self._begun = False

    def pick(self, log_line: str) -> str | None:
        _, mark, text = log_line.partition(MARK)
        # Importing Opacus adds a root handler, which logs each line again behind a date.
        if mark and log_line.startswith("INFO"):
            self._begun = True
            return text
        if self._begun and log_line.startswith("WARNING"):
            return f"Warning: {log_line.partition(':')[2].strip()}"
        return None
