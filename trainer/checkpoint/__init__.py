"""Checkpoints: what they hold, which run they belong to, and how a fit resumes from one."""
