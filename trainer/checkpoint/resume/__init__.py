"""What keeps a resume exact, whether it starts from a checkpoint or from an earlier call of `fit`.

`state.py` describes what a fit starts from. `start_hooks.py` keeps the user's start hooks from having their
effects twice, with the help of `snapshot.py` and `attributes.py`.
"""
