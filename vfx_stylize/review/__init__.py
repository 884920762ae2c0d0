"""Previews, wedges and reports of a shot, and diagnostics of a machine."""
