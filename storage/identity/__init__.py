"""Event identity: duplicate detection, provenance, and the recognition of erased events."""
