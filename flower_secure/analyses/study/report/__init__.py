"""A study's report, as one HTML page that needs no other file."""

from flower_secure.analyses.study.report.page import outside_page, report_page

__all__ = ["outside_page", "report_page"]
