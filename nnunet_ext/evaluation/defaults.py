"""Apart from the rest, so that the command line can show them without importing torch."""

NSD_TOLERANCE_MM = 2.0
MIN_LESION_MM3 = 10.0
