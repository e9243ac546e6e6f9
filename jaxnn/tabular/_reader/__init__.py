"""Reads text files, workbooks and data frames into arrays. The entry point is `read.py`.

A text file passes through these stages:

1. `source.py` and `delimiter.py` decode the file and split its lines into cells.
2. `layout.py` finds the header, and `roles.py` decides which column is the label.
3. `collector.py` passes blocks of rows to one reader per column (`columns.py`).
4. `assembly.py` validates the columns and builds the `Table`.

A workbook (`workbooks.py`) or a data frame (`frames.py`) is already split into cells, so it skips
the first stage. The reader never guesses: for an ambiguous cell, it raises an error that says which
`read_table` option to set. Messages say "the option NAME", which the command line prints as --NAME.
"""
