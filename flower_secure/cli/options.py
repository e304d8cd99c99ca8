"""Options that several commands share."""

from typing import Annotated

from typer import Option

Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="That of the files' text, such as cp1252.", show_default="UTF-8"),
]
