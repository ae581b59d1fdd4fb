"""Reading and writing users' files: CSV, TSV, JSON Lines and Parquet, and small texts such as configs."""
