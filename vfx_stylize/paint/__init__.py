"""Paint-overs: strokes on a preview become added or removed density, which is advected through the shot."""
