"""`flower-secure score`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from flower_secure.cli.options import DecimalMark, Encoding
from flower_secure.errors import FileError


def score(
    saved: Annotated[Path, Argument(help="The model of a run on tables or images, or of a study.")],
    data: Annotated[
        Path, Argument(help="A table with the model's columns, or images. It needs no label.")
    ],
    copy: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A column to copy to the result, such as an id. Repeatable."),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="MODULE:FACTORY", help="The code of a model of your own, to be imported."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The new CSV.", show_default="standard output")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(metavar="NAME_OR_FOLDER", help="For images: the backbone of the training."),
    ] = None,
    encoding: Encoding = None,
    decimal: DecimalMark = None,
) -> None:
    """Score new rows or images with a saved model."""
    from flower_secure.files import require_writable, write_atomically
    from flower_secure.training.scoring import score_file

    if out is not None:
        if out.exists():
            raise FileError(f"{out} exists already, and is not overwritten")
        require_writable(out)
    text, notes = score_file(
        saved, data, model, copy or (), backbone, partial(echo, err=True), encoding, decimal
    )
    for note in notes:
        echo(note, err=True)
    if out is None:
        echo(text.encode(), nl=False)
    else:
        write_atomically(out, text.encode(), mode=0o600)
