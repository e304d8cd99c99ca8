"""`flower-secure bundle`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo


def bundle(app: Annotated[Path, Argument(help="The app's folder, as given to flwr run.")]) -> None:
    """Print an app's hash for a policy's approved-bundles, and list the files to review."""
    from flower_secure.flower.fab import Bundle

    built = Bundle.build(app)
    # Only the hash goes to standard output. Quoting keeps a name from hiding in control codes.
    echo(f"A site would run {built.client_app!r}. The hash covers these files:", err=True)
    echo("\n".join(f"  {name!r}" for name in built.files), err=True)
    echo(built.digest)
