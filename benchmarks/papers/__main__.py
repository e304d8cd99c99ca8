"""Run each paper's comparison, or those named."""

import importlib
import sys

from benchmarks.figures import Sheet

PARTS = ("weights", "survival", "validation", "hospitals", "everything")

sheet = Sheet("papers")
for name in sys.argv[1:] or PARTS:
    importlib.import_module(f"benchmarks.papers.{name}").compare(sheet)
sheet.finish()
