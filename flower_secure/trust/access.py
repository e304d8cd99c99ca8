"""How a consortium's sites reach its SuperLink, and how each side knows the other."""

import ipaddress
import re
from typing import Annotated

from pydantic import AfterValidator

from flower_secure.errors import SettingError
from flower_secure.trust.documents import Fields

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9][A-Za-z0-9.-]{0,252})):([0-9]{1,5})")


def split_address(address: str, setting: str = "address") -> tuple[str, int]:
    """Read HOST:PORT. An IPv6 host stands in brackets."""
    found = _ADDRESS.fullmatch(address)
    if found is None or not 0 < int(found[3]) < 2**16:
        raise SettingError(setting, address, "HOST:PORT, such as studies.example.org:8443")
    return found[1] or found[2], int(found[3])


def require_reachable(address: str) -> str:
    """Refuse an address that stands for every interface, at which no site can connect."""
    host, _ = split_address(address)
    if host == "0.0.0.0" or (":" in host and not _is_specific(host)):
        raise SettingError("address", address, "the name or address that the hospitals connect to")
    return address


def _is_specific(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def _certificate(text: str) -> str:
    from flower_secure.trust.certificates import expiry

    expiry(text.encode())
    return text


def _node_key(text: str) -> str:
    from flower_secure.trust.certificates import read_point

    if not re.fullmatch(r"0[23][0-9a-f]{96}", text):  # One spelling, so that no key is in twice.
        raise ValueError("it is no compressed point")
    read_point(text)
    return text


Address = Annotated[str, AfterValidator(require_reachable)]
Certificate = Annotated[str, AfterValidator(_certificate)]
NodeKey = Annotated[str, AfterValidator(_node_key)]


class Access(Fields):
    """The SuperLink's address, the certificate of its CA, and each member's node key by name."""

    address: Address
    authority: Certificate
    node_keys: dict[str, NodeKey]
