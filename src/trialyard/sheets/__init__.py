"""From a CSV, Excel or Parquet file, as people save it, to a frame."""
