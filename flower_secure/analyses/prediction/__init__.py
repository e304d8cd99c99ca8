"""A risk model for a yes-or-no outcome, validated at the sites.

See docs/reference/prediction.md.
"""
