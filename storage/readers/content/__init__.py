"""The bytes of a file: unpacked if they are compressed, and refused if they are damaged or unreadable."""
