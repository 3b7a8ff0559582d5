"""The whole pipeline on synthetic scans, small enough for a laptop."""
