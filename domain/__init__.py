"""Types and rules that every layer shares: events, items, histories and data sets."""
