"""File import.

`formats` detects a file's format from its content and reads it into a `Table` of text. The later
stages are the same for every format: `parsing` maps columns to fields and converts their cells,
and `events` or `attributes` stores the result.
"""
