"""What a job writes: its output and side files, the claims on them, the gates, and held outputs."""
