"""Sources whose cells have types: Parquet, workbooks, databases and frames."""
