"""A table of drafts (drafts.py) to scores (scoring.py) and typed results; those to a screen, a page or a table."""
