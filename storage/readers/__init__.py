"""One reader per input format, behind `open_source`."""
