"""The classes that users subclass (`Module`, `DataModule`, `Callback`), and how their hooks are found."""
