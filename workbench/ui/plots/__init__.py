"""Data in, figure out. Nothing here measures, and nothing touches pyplot's state."""
