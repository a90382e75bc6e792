# These need an environment of their own, so they run only when their file is named: see `make test-libraries`.
collect_ignore = ["test_quick_starts.py"]
