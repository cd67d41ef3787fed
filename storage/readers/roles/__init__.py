"""Finds the labels, ids and other roles that lie beside the features, in other arrays or files."""
