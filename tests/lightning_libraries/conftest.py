# These need the environment of `make test-libraries`, so they run only when their file is named.
collect_ignore = ["test_quick_starts.py"]
