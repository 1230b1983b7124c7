"""Usage logs and price lists, read from files as people save them."""
