-- Each local model on each node, of the calls that reached a server.
SELECT DISTINCT node, model FROM {measured} WHERE locality = 'local' AND {served} AND {in_range}
