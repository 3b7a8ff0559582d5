"""From a table of scans as they arrived to a raw dataset."""
