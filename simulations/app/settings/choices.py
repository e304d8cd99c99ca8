"""The values of settings that mean something to the app."""

AGGREGATIONS = ("paillier", "secret-share", "plain")
SCHEMES = ("packed", "lattice")
NOISES = ("local", "distributed", "central", "off")
SCHEDULES = ("constant", "rising", "falling")
TABLES, IMAGING = "tables", "imaging"
MODELS = ("logistic", "mlp")
# These say which column is which. `positive` and `drop` hold several values, as a line of CSV.
COLUMN_SETTINGS = ("label", "positive", "site_column", "patient_column", "drop")
# The secure sum carries these two. For patients, a round of them is one step, not several.
SUM_NOISES = ("distributed", "central")
# A sum of two shows each the other's update.
LEAST_SAMPLE = 3
# A run config cannot hold None.
AUTO = "auto"
NO_LEDGER = "none"
STUDY_KEY = "study"
# Tells deployed sites how many they are, which a run config may leave open.
SITES_KEY = "sites"
