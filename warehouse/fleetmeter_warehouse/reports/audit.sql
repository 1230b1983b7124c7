SELECT * EXCLUDE (set_at)
FROM {changes}
WHERE {in_range}
    AND ($type IS NULL OR type = $type)
    AND ($actor IS NULL OR actor = $actor)
    AND ($search IS NULL OR contains(lower(concat_ws(chr(10), subject, reason, before, after)), lower($search)))
ORDER BY set_at, id
