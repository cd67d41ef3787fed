"""How the text of one cell spells a number or a time."""
