"""`nextpick report`: presents a backtest to a shop owner, in one HTML page."""
