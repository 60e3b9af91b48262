"""Detection of MovieLens files, which have no header, from the pattern of their first row."""

import re

from storage.importing.parsing.column_names import ImportKind
from storage.importing.parsing.table import Layout

_GENRES = (
    *("", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary"),
    *("Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi"),
    *("Thriller", "War", "Western"),
)
_MOVIE_HEADER = ["item_id", "title", "year", "genres"]
_YEAR = re.compile(r"\((\d{4})\)[^(]*(\(V\))?$")
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}  # from surrogate escapes


def _build_movie_row(item_id: str, title: str, genres: str) -> list[str]:
    year = _YEAR.search(title)
    return [item_id, title.translate(_LATIN_1), year[1] if year else "", genres]


def _convert_genre_list_row(cells: list[str]) -> list[str]:
    return _build_movie_row(*cells) if len(cells) == 3 else []  # an empty row is rejected


def _convert_genre_flag_row(cells: list[str]) -> list[str]:
    if len(flags := cells[5:]) != len(_GENRES):
        return []
    genres = (name for name, flag in zip(_GENRES, flags, strict=True) if flag.strip()[:1] == "1")
    return _build_movie_row(cells[0], cells[1], "|".join(filter(None, genres)))


_INT = r"\d+(\.0)?"  # a spreadsheet may have converted it to a float
# Each pattern matches a row's cells, joined by newlines.
_LAYOUTS: dict[ImportKind, dict[str, Layout]] = {
    "events": {
        # u.data and ratings.dat
        rf"{_INT}\n{_INT}\n[0-5]([.,]\d+)?\n\d{{9,10}}(\.0)?": Layout(
            ["user_id", "item_id", "rating", "timestamp"]
        ),
    },
    "items": {
        rf"{_INT}(\n.*){{4}}(\n[01](\.0)?){{19}}": Layout(
            _MOVIE_HEADER, _convert_genre_flag_row
        ),  # u.item
        rf"{_INT}\n.*\(\d{{4}}\)\n.+": Layout(_MOVIE_HEADER, _convert_genre_list_row),  # movies.dat
    },
    "users": {
        # u.user, and users.dat
        rf"{_INT}\n{_INT}\n[MF]\n\w+\n\S+": Layout(
            ["user_id", "age", "gender", "occupation", "zip"]
        ),
        rf"{_INT}\n[MF]\n{_INT}\n{_INT}\n\S+": Layout(
            ["user_id", "gender", "age", "occupation", "zip"]
        ),
    },
}


def detect_layout(kind: ImportKind, cells: list[str]) -> Layout | None:
    row = "\n".join(cell.strip() for cell in cells).strip()
    layouts = _LAYOUTS[kind].items()
    return next((layout for pattern, layout in layouts if re.fullmatch(pattern, row, re.I)), None)
