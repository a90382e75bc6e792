"""The classes that users subclass: `Module`, `DataModule` and `Callback`. Start reading at `module`.

`hooks` finds the methods that they override, so that the loops call only those.
"""
