"""Rules for every file that the package stores."""

from flower_secure.files.versions import check_format, read_tensors
from flower_secure.files.writing import (
    clear_drafts,
    create_atomically,
    keep_outputs,
    make_folder,
    naming_failure,
    record_output,
    refuse_url,
    remove_output,
    require_distinct,
    require_no_input,
    require_replaceable,
    require_writable,
    set_aside,
    sync_folder,
    write_atomically,
    write_output,
)

__all__ = [
    "check_format",
    "clear_drafts",
    "create_atomically",
    "keep_outputs",
    "make_folder",
    "naming_failure",
    "read_tensors",
    "record_output",
    "refuse_url",
    "remove_output",
    "require_distinct",
    "require_no_input",
    "require_replaceable",
    "require_writable",
    "set_aside",
    "sync_folder",
    "write_atomically",
    "write_output",
]
