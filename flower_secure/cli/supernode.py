"""`flower-secure supernode`"""

from pathlib import Path
from typing import Annotated

from typer import Option


def supernode(
    superlink: Annotated[str, Option(help="The SuperLink, as HOST:PORT.")],
    root_certificates: Annotated[
        Path, Option(exists=True, dir_okay=False, help="The certificate of the SuperLink's CA.")
    ],
    auth_supernode_private_key: Annotated[
        Path, Option(exists=True, dir_okay=False, help="The key that the SuperLink has registered.")
    ],
    node_config: Annotated[
        str, Option(help='As for flower-supernode. It must set secure-policy="FILE".')
    ],
    port: Annotated[int, Option(min=1, max=65535, help="Unused: the node opens no port.")] = 9094,
) -> None:
    """Start a SuperNode that runs only the app bundles that the site's policy approves."""
    from flower_secure.clients.node.supernode import run_supernode

    run_supernode(superlink, root_certificates, auth_supernode_private_key, node_config)
