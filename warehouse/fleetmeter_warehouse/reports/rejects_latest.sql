SELECT rejected_at, reason, origin, fields, count(*) OVER () AS matching
FROM {reject}
WHERE {in_range} AND contains(lower(concat_ws(' ', reason, origin, fields)), lower($search))
ORDER BY rejected_at DESC, origin
LIMIT $limit
