"""A risk model for a yes-or-no outcome, validated at the sites. docs/prediction.md explains it."""
