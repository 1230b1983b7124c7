SELECT rejected_at, reason, origin, fields
FROM {reject}
WHERE {in_range}
ORDER BY rejected_at DESC, origin
LIMIT $limit
