"""Reading of .xlsx worksheets as rows of text."""

import datetime
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from rerank_ray.errors import UserError
from rerank_ray.formats.line_reader import open_bytes

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_UNCOMPRESSED_BYTES = 2_000_000_000


@contextmanager
def open_workbook(url: str) -> Iterator[Workbook]:
    import openpyxl

    with open_bytes(url) as file:
        try:
            uncompressed_bytes = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if uncompressed_bytes > MAX_UNCOMPRESSED_BYTES:
                raise UserError(
                    f"{url} has {uncompressed_bytes:,} bytes when uncompressed; the limit for a workbook is "
                    f"{MAX_UNCOMPRESSED_BYTES:,}. Save it as CSV."
                )
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                yield workbook
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise UserError(f"{url} is not an .xlsx workbook, or is corrupt or password-protected: {error}") from None


def read_sheet_rows(sheet: ReadOnlyWorksheet) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's number and cells. A formula is read as the value that was saved with it."""
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape

    def format_cell(value: object) -> str:
        if isinstance(value, str):
            return "" if value in ERROR_CODES else unescape(value)
        if isinstance(value, datetime.datetime):
            return value.isoformat(" ").removesuffix(" 00:00:00")
        return "" if value is None else str(value)

    sheet.reset_dimensions()  # some programs write wrong dimensions, which would hide rows
    for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield row_number, list(map(format_cell, values))


def read_records(url: str, sheet_name: str) -> Iterator[tuple[int, list[str]]]:
    with open_workbook(url) as workbook:
        yield from read_sheet_rows(workbook[sheet_name])
