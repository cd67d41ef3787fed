"""The version number, apart from the package's root, which imports every layer."""

__version__ = "0.3.0"
