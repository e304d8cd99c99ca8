"""Options that several commands share."""

from typing import Annotated

from typer import Option

Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="That of the files' text, such as cp1252.", show_default="UTF-8"),
]
OneRowPerPatient = Annotated[
    bool,
    Option("--one-row-per-patient", help="Declare that no patient has more than one row or image."),
]
