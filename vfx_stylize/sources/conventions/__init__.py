"""How producers name, orient and lay out their caches, and what is inferred where a file does not say."""
