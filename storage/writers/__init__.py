"""The forms that a result takes outside its store: tables, graphs and xarray datasets."""
