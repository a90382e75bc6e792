"""The folder that `treadle run` puts on `PYTHONPATH`. Anything in it would hide a module of that name."""
