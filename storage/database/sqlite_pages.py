"""Overwrites the unused bytes of an SQLite file, where stale copies of deleted rows remain.

`secure_delete` misses the copies that a page split leaves behind, and the only SQL statement that
removes them, VACUUM, blocks writers until the whole file is rebuilt. No byte that SQLite reads is
changed here, so concurrent readers and an interrupted write are harmless. The offsets are those of
https://www.sqlite.org/fileformat2.html.
"""

import os
from collections.abc import Iterator
from struct import unpack_from

# The size of a B-tree page's header, by the page type in its first byte.
_HEADER_BYTES_BY_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
# An overflow page begins with a page number. From this one on, that resembles a B-tree page type.
_MAX_PAGE_COUNT = min(_HEADER_BYTES_BY_TYPE) << 24
_FIRST_DATA_PAGE = 2  # page 1 holds the file header and the schema


class PageFile:
    """The pages of the database file `descriptor`, which are numbered from 1.

    While it is in use, the write-ahead log must be empty and all writers locked out.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        header = os.pread(descriptor, 100, 0)
        (encoded_page_size,) = unpack_from(">H", header, 16)
        self._page_size: int = 65_536 if encoded_page_size == 1 else encoded_page_size
        self.page_count, self._first_trunk_page = unpack_from(">II", header, 28)
        has_pointer_maps = any(header[52:56])  # with auto_vacuum; they resemble B-tree pages too
        self.is_scrubbable = not has_pointer_maps and self.page_count < _MAX_PAGE_COUNT

    def scrub_pages(self, last_page: int, byte_count: int) -> int:
        """Zero the unused bytes in the `byte_count` bytes of pages that end with `last_page`.

        Return the number of the preceding page, or 0 if no page that can hold rows precedes them.
        """
        last_page = min(last_page, self.page_count)
        first_page = max(last_page - byte_count // self._page_size + 1, _FIRST_DATA_PAGE)
        page_numbers = range(first_page, last_page + 1)
        free_offsets = dict(self._iterate_free_pages(page_numbers))
        for number in page_numbers:
            stored_page = self._read_page(number)
            page = bytearray(stored_page)
            if number in free_offsets:
                unused_ranges = [(free_offsets[number], self._page_size)]
            else:
                unused_ranges = _find_unused_ranges(stored_page)
            for start, stop in unused_ranges:
                page[start:stop] = bytes(stop - start)
            if page != stored_page:
                os.pwrite(self._descriptor, page, (number - 1) * self._page_size)
        return 0 if first_page == _FIRST_DATA_PAGE else first_page - 1

    def _iterate_free_pages(self, page_numbers: range) -> Iterator[tuple[int, int]]:
        """Yield each freelist page among `page_numbers`, with the offset of its unused bytes."""
        trunk_page = self._first_trunk_page
        visited_pages = {0}  # 0 ends the list
        while trunk_page not in visited_pages:
            visited_pages.add(trunk_page)
            page = self._read_page(trunk_page)
            next_trunk_page, leaf_count = unpack_from(">II", page)
            if trunk_page in page_numbers:
                yield trunk_page, 8 + 4 * leaf_count
            leaf_pages = unpack_from(f">{leaf_count}I", page, 8)
            yield from ((number, 0) for number in filter(page_numbers.__contains__, leaf_pages))
            trunk_page = next_trunk_page

    def _read_page(self, number: int) -> bytes:
        return os.pread(self._descriptor, self._page_size, (number - 1) * self._page_size)


def _find_unused_ranges(page: bytes) -> list[tuple[int, int]]:
    """Return the unallocated region and the freeblocks of `page`, if it is a valid B-tree page."""
    if page[0] not in _HEADER_BYTES_BY_TYPE:
        return []
    freeblock_offset, cell_count, content_offset = unpack_from(">HHH", page, 1)
    ranges = [(_HEADER_BYTES_BY_TYPE[page[0]] + 2 * cell_count, content_offset or 65_536)]
    while ranges[-1][1] <= freeblock_offset <= len(page) - 4:
        next_offset, size = unpack_from(">HH", page, freeblock_offset)
        ranges.append((freeblock_offset + 4, freeblock_offset + max(size, 4)))
        freeblock_offset = next_offset
    is_valid = not freeblock_offset and all(start <= stop <= len(page) for start, stop in ranges)
    return ranges if is_valid else []
