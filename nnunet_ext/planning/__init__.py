"""From a dataset and settings to a plans file."""
