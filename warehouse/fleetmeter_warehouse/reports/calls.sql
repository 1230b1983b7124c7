SELECT {columns}
FROM {calls}
WHERE {in_range} AND {passes} AND {matches} AND {after_cursor}
ORDER BY {order}
LIMIT {limit}
