"""What is on disk: datasets, results, checkpoints, and one reader per format."""
