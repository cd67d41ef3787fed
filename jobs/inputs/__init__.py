"""A job's inputs are listed, identified and staged here."""
