"""How well `agreement`, the warnings and `review` find what is wrong."""
