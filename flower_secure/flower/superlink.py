"""Flower's SuperLink as an ASGI app that keeps its state in memory and runs no code."""

import os
from base64 import b64decode
from collections.abc import Mapping
from datetime import datetime

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, TIMESTAMP_HEADER
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    NodeStatus,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, verify_signature
from flwr.superlink.main import create_app

FLEET_PREFIX = "/v1/fleet"


class SuperLink:
    """One that admits these nodes, by name, and no others."""

    def __init__(self, node_keys: Mapping[str, EllipticCurvePublicKey]) -> None:
        os.environ.pop("FLWR_DATABASE", None)
        self.app = create_app()
        self.app.state.enable_supernode_auth = True
        self._state = self.app.state.linkstate_factory.state()
        self._members = {public_key_to_bytes(key): (name, key) for name, key in node_keys.items()}
        for written, (name, _) in self._members.items():
            self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, written, 0, name=name)

    def connected(self) -> list[str]:
        """Name the members whose nodes are there."""
        return sorted(node.name for node in self._state.get_node_info(statuses=[NodeStatus.ONLINE]))

    def signer(self, headers: Mapping[str, str]) -> tuple[str, float] | None:
        """Give the member that signed a request and the time on its clock, whatever that is."""
        try:
            name, key = self._members[b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])]
            stamp, signature = headers[TIMESTAMP_HEADER], headers[FLEET_HTTP_SIGNATURE_HEADER]
            if verify_signature(key, stamp.encode(), b64decode(signature)):
                return name, datetime.fromisoformat(stamp).timestamp()
        except (KeyError, ValueError):
            pass
        return None
