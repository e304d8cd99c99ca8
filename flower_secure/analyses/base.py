"""What an analysis provides. A new one is a file like `statistics.py`, listed in `registry.py`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from flower_secure.analyses.analysis import Coordination
from flower_secure.sums.bounded.inquiry import Ask, Protection, Shape
from flower_secure.sums.bounded.rows import Rows
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

Options = TypeVar("Options")
Result = TypeVar("Result")


class Analysis(ABC, Generic[Options, Result]):
    """Built alike at the coordinator and at each site, from public settings alone.

    The engine groups rows by patient, clips, charges and adds the noise. That leaves one duty: a
    row's part depends only on that patient and on the ask, never on another patient's row.
    """

    options_type: ClassVar[type[Any]]
    draws_lots: ClassVar[bool] = False
    """Whether it divides the patients by lot. A site keeps hashes of their ids only then."""

    def __init__(self, options: Options, schema: Schema, protection: Protection) -> None:
        self.options, self.schema, self.protection = options, schema, protection

    @abstractmethod
    def coordinate(self) -> Coordination[Result]:
        """Ask for sums and work out the result. It does no I/O."""

    @abstractmethod
    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, with its share of this analysis's budget, or raise Refusal."""

    @abstractmethod
    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Give each row's part in an ask's sum."""
