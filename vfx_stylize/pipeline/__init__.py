"""Resolve settings, schedule keyframes, run a shot and resume it."""
