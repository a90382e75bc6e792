"""One call of an entry point: assembling its parts, running its loop, and cleaning up."""
