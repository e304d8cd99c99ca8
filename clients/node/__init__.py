"""A SuperNode that runs only the app bundles that its site has approved."""
