"""One module for each command, named after it and holding it as `command`.

`--help` imports them all, so each imports what it works with inside its function.
"""
