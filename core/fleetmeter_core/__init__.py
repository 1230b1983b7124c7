"""Events, dimensions, settings and pure rules. Nothing here does I/O."""
