"""Where a table starts and ends in a text file or a sheet, and what is not part of it."""
