"""What people see of a summary: worded once, and shown in a terminal, a `repr` or a notebook."""
