"""What model servers put on the wire: one small parser for each format. Nothing here does I/O or reads a clock."""
