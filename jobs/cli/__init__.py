"""The command line: its commands, its parser and its help."""
