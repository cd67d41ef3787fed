"""Which of a source's columns are features, which have a role, and which are left out."""
