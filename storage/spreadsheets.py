"""Protection of CSV output against formula injection."""

# Includes the escape character itself, so that escaping is reversible.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "'")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell
