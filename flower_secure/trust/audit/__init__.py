"""The audit logs: what each party writes, and how anyone checks it."""
