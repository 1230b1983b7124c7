"""Reports, which the commands and the API share. A report is a function from a `Reader` to rows."""
