"""One module for each group of routes, holding it as `router`."""
