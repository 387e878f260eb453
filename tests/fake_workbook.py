"""Workbooks, as a spreadsheet saves them."""

import io

from openpyxl import Workbook


def workbook(*sheets):
    book, file = Workbook(write_only=True), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()
