"""The five papers' comparisons, ablations and sweeps, on data sets small enough for two cores."""
