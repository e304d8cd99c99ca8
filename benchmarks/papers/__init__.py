"""Published analyses, each beside its peer on the pooled rows."""
