"""A hospital's files, read against a schema. docs/tables.md describes each step."""
