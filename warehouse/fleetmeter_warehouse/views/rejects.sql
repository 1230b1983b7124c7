-- One row for each line that was set aside.
SELECT * FROM {reject}
