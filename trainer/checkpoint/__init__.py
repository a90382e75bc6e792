"""Checkpoints: what they hold, which run they belong to, and how a fit resumes from one.

Start with the table in `manager.py`, which lists all that is saved and the order in which it is restored.
`resume/` keeps a resume exact, `runs/` decides which run a fit continues, and `storage/` handles files.
"""
