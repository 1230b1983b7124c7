"""ClickHouse, in an environment of its own: one statement for each line read, and its rows and seconds as a line."""

import json
import sys
import time

from chdb.session import Session

session = Session(sys.argv[1])
for line in sys.stdin:
    started = time.perf_counter()
    rows = session.query(json.loads(line), "JSONEachRow").bytes()
    print(json.dumps([time.perf_counter() - started, rows.decode()]), flush=True)
session.close()
