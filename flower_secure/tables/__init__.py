"""A hospital's files, read against a schema. docs/reference/tables.md describes each step."""
