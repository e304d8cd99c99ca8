"""A systemd unit that keeps a command running."""

import getpass
import json
import sysconfig
from collections.abc import Sequence
from pathlib import Path

_UNIT = """\
[Unit]
Description={description}
After=network-online.target
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
User={user}
ExecStart={command}
Restart=always
RestartSec=5
SuccessExitStatus=143
UMask=0077
NoNewPrivileges=true

[Install]
WantedBy=multi-user.target"""


def unit(description: str, arguments: Sequence[str | Path]) -> str:
    """Return the unit that runs `flower-secure` with these arguments, as the present user."""
    program = Path(sysconfig.get_path("scripts"), "flower-secure")
    command = " ".join(_quoted(str(word)) for word in (program, *arguments))
    return _UNIT.format(description=description, user=getpass.getuser(), command=command)


def _quoted(word: str) -> str:
    """systemd reads C's escapes between quotes, and expands % and $ even there."""
    if all(letter.isalnum() or letter in "/._-:" for letter in word):
        return word
    return json.dumps(word, ensure_ascii=False).replace("%", "%%").replace("$", "$$")
