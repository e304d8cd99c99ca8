"""`flower-secure ledger`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo


def ledger(
    path: Annotated[Path, Argument(help="The file that the node config's dp-ledger names.")],
) -> None:
    """Show the privacy that a site has spent, against whom it holds, and what left outside it."""
    from flower_secure.privacy.ledger_statement import describe, read_statements

    sections = ["\n".join(describe(statement)) for statement in read_statements(path)]
    # Plain echo, so that brackets in a name are not read as markup.
    echo("\n\n".join(sections) or "Nothing is spent, and no exact figure is recorded.")
