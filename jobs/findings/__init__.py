"""What a job tells of its data: scores, warnings, drift and checks of labels."""
