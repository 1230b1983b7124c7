"""The operations that change the books, and the coordinator that enforces budgets and caps across the fleet."""
