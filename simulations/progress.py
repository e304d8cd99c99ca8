"""The app's own lines in Flower's log, marked so that the launcher can pick them out."""

import logging

MARK = "flower-secure: "


def announce(text: str) -> None:
    logging.getLogger("flwr").info("%s%s", MARK, text)


def announcement_in(log_line: str) -> str | None:
    _, mark, text = log_line.partition(MARK)
    return text if mark else None
