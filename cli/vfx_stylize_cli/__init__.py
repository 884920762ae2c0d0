"""The vfx-stylize command."""
