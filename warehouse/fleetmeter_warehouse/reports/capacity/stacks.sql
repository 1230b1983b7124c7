-- Each local model on each node.
SELECT DISTINCT node, model FROM {measured} WHERE locality = 'local' AND {in_range}
