"""Events, settings and the rules for prices and limits. Nothing here does I/O."""
