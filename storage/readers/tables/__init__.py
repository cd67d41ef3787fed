"""What all tables share, whether their cells are typed or are text."""
