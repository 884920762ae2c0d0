"""The objective, its loss terms and their pretrained networks."""
