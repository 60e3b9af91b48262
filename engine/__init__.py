"""Maps queries to ranked item ids. This package depends on neither HTTP nor SQL."""
