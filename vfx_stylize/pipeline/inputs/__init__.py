"""From the settings and the files around a shot to its conventions, its placement and its side files."""
