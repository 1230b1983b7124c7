"""The Parquet ledger, its DuckDB views and the reports over them."""
