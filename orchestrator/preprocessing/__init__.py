"""`avsweep prepare`: converts a directory of talking-face videos into a corpus."""
