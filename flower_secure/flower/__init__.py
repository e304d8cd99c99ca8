"""Flower's records, and every use of its private parts.

The files are imported one by one, so that a site's mod does not load Flower's SuperNode or CLI.
"""
