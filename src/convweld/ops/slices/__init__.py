"""Moving and adding channel slices of maps."""
