-- The changes in the range, after the last one before it, which says where each cap began.
SELECT credential, changed_at, cap, reason
FROM {caps}
WHERE {before_end}
QUALIFY {in_range} OR changed_at = max(changed_at) FILTER (NOT {in_range}) OVER (PARTITION BY credential)
ORDER BY credential, changed_at
