-- One row for each change of a remote credential's cap.
SELECT credential, changed_at, cap, reason FROM {cap} WHERE reason IS NOT NULL
