"""One offline page of tables, plots and pictures of cases, for every command that reports."""
