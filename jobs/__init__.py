"""What users ask for: commands, settings, the runner, estimators and reports."""
