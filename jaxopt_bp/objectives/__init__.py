"""Objectives: residuals, their groups and losses, and the data that they take."""
