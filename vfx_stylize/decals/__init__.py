"""Decals: discs of the style image that ride the surface of smoke, so that its relief has whole motifs."""
