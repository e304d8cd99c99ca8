"""Rules for every file that the package stores."""

from flower_secure.files.atomic import (
    clear_drafts,
    create_atomically,
    make_folder,
    naming_failure,
    sync_folder,
    write_atomically,
)
from flower_secure.files.checks import (
    refuse_url,
    require_distinct,
    require_no_input,
    require_writable,
)
from flower_secure.files.outputs import record_output, require_replaceable, write_output
from flower_secure.files.versions import check_format, read_tensors

__all__ = [
    "check_format",
    "clear_drafts",
    "create_atomically",
    "make_folder",
    "naming_failure",
    "read_tensors",
    "record_output",
    "refuse_url",
    "require_distinct",
    "require_no_input",
    "require_replaceable",
    "require_writable",
    "sync_folder",
    "write_atomically",
    "write_output",
]
