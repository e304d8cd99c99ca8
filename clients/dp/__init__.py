"""DP-SGD at a site, with Opacus. Importing a module from here loads torch."""
