"""Reads a CSV, Excel or Parquet file, as people save it, and its cells as numbers, dates or text.

`reading.read_table` is the way in. Nothing here knows of targets or models.
"""
