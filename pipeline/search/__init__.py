"""A search as tasks: its question, their sizes and order, and the ledger of what is done."""
