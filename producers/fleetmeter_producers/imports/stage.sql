-- A batch of a usage log's rows, each without an id given a hash of its contents.
SELECT *, CASE WHEN id IS NULL THEN md5(concat_ws(chr(31), {contents})) END AS digest
FROM (SELECT line, {values} FROM batch)
