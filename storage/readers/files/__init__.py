"""Which files a path or a glob means, and how their bytes are opened."""
