"""Which files a path, a folder or a glob means."""
